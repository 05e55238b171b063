use anyhow::Result;
use kengine_study::printable;
use kengine_study::probes::{self, Description, OptionDescription};

use crate::arguments::LimitArguments;
use crate::terminal::{Terminal, columns};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the built-in probes, with their hooks and options
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a probe's hooks and options in full
    Inspect {
        /// A .wasm file or a built-in name
        probe: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        limits: LimitArguments,
    },
}

pub fn run(command: Command, terminal: &Terminal) -> Result<()> {
    match command {
        Command::List { json: true } => terminal.print_json(&probes::list()?)?,
        Command::List { json: false } => {
            terminal.print(&probes::list()?.iter().map(brief).collect::<Vec<_>>().join("\n\n"))
        }
        Command::Inspect { probe, json: true, limits } => {
            terminal.print_json(&probes::inspect(&probe, limits.settle())?)?
        }
        Command::Inspect { probe, json: false, limits } => {
            terminal.print(&full(&probes::inspect(&probe, limits.settle())?))
        }
    }
    Ok(())
}

fn hooks(probe: &Description) -> String {
    probe.hooks.iter().map(|hook| format!("{} ({})", hook.hook, hook.access)).collect::<Vec<_>>().join(", ")
}

fn brief(probe: &Description) -> String {
    let options: Vec<&str> = probe.options.iter().map(|option| option.name.as_str()).collect();
    format!(
        "{}: {}\n  hooks:   {}\n  options: {}",
        probe.name,
        printable(&probe.about),
        hooks(probe),
        options.join(", ")
    )
}

fn full(probe: &Description) -> String {
    let facts = [
        ["source", probe.file.as_deref().unwrap_or("built in")],
        ["sha256", &probe.sha256],
        ["hooks", &hooks(probe)],
        ["row-local", if probe.row_local { "yes" } else { "no" }],
    ]
    .map(|row| row.map(str::to_owned));
    let options: Vec<String> = probe.options.iter().map(|option| usage(&probe.name, option)).collect();
    let options = if options.is_empty() { "It has no options.".into() } else { options.join("\n") };
    format!(
        "{} {}: {}\n\n{}\n\n{options}",
        probe.name,
        printable(&probe.version),
        printable(&probe.about),
        columns(&facts, "<<")
    )
}

fn usage(probe: &str, option: &OptionDescription) -> String {
    let values = if option.choices.is_empty() { option.kind.to_uppercase() } else { option.choices.join("|") };
    let remarks = [
        option.default.as_ref().map(|value| format!(" [default: {value}]")),
        option.required.then(|| " [required]".into()),
        option.per_item.then(|| " [an item may set it]".into()),
    ];
    let help = option.help.clone() + &remarks.into_iter().flatten().collect::<String>();
    format!("--set {probe}.{}={}\n    {}", option.name, printable(&values), printable(&help))
}
