mod show;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use kengine_base::{Reporter, printable};
use kengine_host::Limits;
use kengine_probe_kit::{self as probes, Inspected, Language};
use kengine_store::plan::ProbePlan;
use kengine_study::{check, open_recording};
use serde::Serialize;

use super::{Context, Outcome};
use crate::arguments::{LimitArguments, ModelArguments};
use crate::terminal::Terminal;

#[derive(Clone, Copy, ValueEnum)]
pub enum LanguageName {
    Rust,
    Python,
    #[value(alias = "javascript")]
    Js,
    C,
}

#[derive(Args)]
pub struct Printing {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Printing {
    fn print<T: Serialize>(&self, terminal: &Terminal, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        if self.json {
            return terminal.print_json(value);
        }
        terminal.print(&text(value));
        Ok(())
    }
}

#[derive(Args)]
pub struct CheckArguments {
    /// Anything that --probe takes
    probe: String,
    /// Set one of its options
    #[arg(long, value_name = "PROBE.KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    printing: Printing,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    limits: LimitArguments,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a folder with a working probe
    New {
        /// The folder, whose name becomes the probe's
        name: PathBuf,
        #[arg(long, value_enum, default_value = "rust")]
        lang: LanguageName,
    },
    /// Build the folder NAME into NAME/NAME.wasm, or NAME.py into NAME.wasm
    Build {
        #[arg(default_value = ".")]
        name: PathBuf,
        /// Write the component here instead
        #[arg(long, value_name = "FILE.wasm")]
        out: Option<PathBuf>,
        #[command(flatten)]
        limits: LimitArguments,
    },
    /// Try a probe on a small built-in model, or on --model. Exits with 1 if it fails
    #[command(mut_arg("model", |model| model.help("A folder, a GGUF file or a hub id [default: a small built-in model]")))]
    Check(Box<CheckArguments>),
    /// List the built-in probes, with their hooks and options
    List(Printing),
    /// Show what a probe or a bundle can read and rewrite, and its options
    Inspect {
        /// Anything that --probe takes
        probe: String,
        #[command(flatten)]
        printing: Printing,
        #[command(flatten)]
        limits: LimitArguments,
    },
    /// Put built probes in one file, with their presets, data, README and licence
    Pack {
        /// Built probes' folders, or Python files. The probes run in this order
        #[arg(required = true)]
        folders: Vec<PathBuf>,
        #[arg(long, value_name = "FILE.kprobe")]
        out: PathBuf,
        #[command(flatten)]
        printing: Printing,
        #[command(flatten)]
        limits: LimitArguments,
    },
    /// Upload a bundle to an OCI registry, with Docker's credentials
    Push {
        bundle: PathBuf,
        /// Such as ghcr.io/me/counter:1
        reference: String,
        #[command(flatten)]
        printing: Printing,
    },
    /// Download a bundle, and renew the copy that --probe oci://REF uses
    Pull {
        /// Such as ghcr.io/me/counter:1
        reference: String,
        /// [default: the repository's last word, and .kprobe]
        #[arg(long, value_name = "FILE.kprobe")]
        out: Option<PathBuf>,
        #[command(flatten)]
        printing: Printing,
    },
}

pub fn run(command: Command, context: &Context) -> Result<Outcome> {
    let Context { session, terminal, .. } = context;
    let runtime = |limits: LimitArguments| session.runtime(limits.settle());
    match command {
        Command::New { name, lang } => {
            let language = match lang {
                LanguageName::Rust => Language::Rust,
                LanguageName::Python => Language::Python,
                LanguageName::Js => Language::JavaScript,
                LanguageName::C => Language::C,
            };
            probes::scaffold(&name, language)?;
            let source = name.join(language.source());
            terminal.note(&format!("Edit {}, and then: kengine probe build {}", source.display(), name.display()));
        }
        Command::Build { name, out, limits } => {
            terminal.print(&printable(
                &probes::build(&name, out.as_deref(), &runtime(limits)?, terminal)?.display().to_string(),
            ));
        }
        Command::Check(arguments) => return run_check(*arguments, context),
        Command::List(printing) => {
            printing.print(terminal, &probes::list(&session.runtime(Limits::DEFAULT)?)?, |all| {
                all.iter().map(show::brief).collect::<Vec<_>>().join("\n\n")
            })?;
        }
        Command::Inspect { probe, printing, limits } => {
            printing.print(
                terminal,
                &probes::inspect(&probe, &runtime(limits)?, open_recording, terminal)?,
                |inspected| match inspected {
                    Inspected::Probe(probe) => show::full(probe),
                    Inspected::Bundle(bundle) => show::bundle(bundle),
                },
            )?;
        }
        Command::Pack { folders, out, printing, limits } => {
            printing.print(
                terminal,
                &probes::pack(&folders, &out, &runtime(limits)?, open_recording, terminal)?,
                |packed| {
                    printable(&format!(
                        "{} holds {}, and has the sha256 {}",
                        packed.file,
                        packed.probes.join(", "),
                        packed.sha256
                    ))
                },
            )?;
        }
        Command::Push { bundle, reference, printing } => {
            printing
                .print(terminal, &probes::push(&bundle, &reference, terminal)?, |pushed| pushed.reference.clone())?;
        }
        Command::Pull { reference, out, printing } => {
            let pulled = probes::pull(&reference, out.as_deref(), terminal)?;
            printing
                .print(terminal, &pulled, |pulled| printable(&format!("{} is {}", pulled.file, pulled.reference)))?;
        }
    }
    Ok(Outcome::Success)
}

fn run_check(
    CheckArguments { probe, set, printing, model, limits }: CheckArguments,
    Context { session, terminal, .. }: &Context,
) -> Result<Outcome> {
    let probes = ProbePlan { probes: vec![probe], options: set, kept_in: None, limits: limits.settle() };
    let plan = check::Plan { probes, names_model: model.model.is_some(), model: model.settle() };
    let summary = check::check(session, &plan)?;
    printing.print(terminal, &summary, show::check)?;
    Ok(Outcome::of_gate(summary.passed))
}
