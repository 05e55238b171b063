use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use clap::Parser;
use kengine_study::probes::ProbeRequests;
use kengine_study::record::Tokens;
use kengine_study::rerun::Earlier;
use kengine_study::run::Unheard;
use kengine_study::{
    Destination, Input, InputSource, Limits, ModelSettings, Reporter, Settings, counted, record, run, score, sweep,
};

use super::compare::findings::{list, paragraphs};
use crate::arguments::{LimitArguments, model_files};
use crate::terminal::Terminal;
use crate::{Command, Outcome};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a run, score, sweep or record
    folder: PathBuf,
    /// Where the run's model is now [default: where it was]
    #[arg(long)]
    model: Option<String>,
    /// The new run's folder [default: a new one under kengine-runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace earlier results in --out
    #[arg(long)]
    force: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    limits: LimitArguments,
}

/// Puts our own in place of every path and limit in the recorded command, which may be a stranger's.
struct Redirection<'a> {
    earlier: Earlier,
    folder: PathBuf,
    model: Option<String>,
    out: Option<PathBuf>,
    force: bool,
    limits: Limits,
    terminal: &'a Terminal,
}

impl Redirection<'_> {
    fn input(&self, input: &mut Input) {
        if matches!(input.source, InputSource::File(_) | InputSource::Stdin) {
            *input = Input { chat: input.chat, ..Input::plain(InputSource::File(self.earlier.input())) };
        }
    }

    fn job(&self, command: &mut Vec<String>, model: &mut ModelSettings, destination: &mut Destination) -> Result<()> {
        command.clone_from(&self.earlier.command);
        self.earlier.find_model(model, self.model.clone(), self.terminal)?;
        let inputs = [model_files(model), vec![self.folder.join("run.json")]].concat();
        *destination = Destination { out: self.out.clone(), force: self.force, format: destination.format, inputs };
        Ok(())
    }

    fn settings(&self, Settings { command, model, probes, destination }: &mut Settings) -> Result<()> {
        *probes = ProbeRequests {
            probes: Vec::new(),
            options: Vec::new(),
            kept_in: Some(self.folder.clone()),
            limits: self.limits,
        };
        self.job(command, model, destination)
    }

    /// Returns the new folder.
    fn run(&self) -> Result<String> {
        let parsed = crate::Arguments::try_parse_from(&self.earlier.command);
        let reporter = self.terminal.reporter();
        Ok(match parsed.map_err(|error| anyhow!("its command cannot be read: {}", crate::one_line(&error)))?.command {
            Command::Run(arguments) => {
                let mut plan = arguments.settle()?;
                self.input(&mut plan.input);
                self.settings(&mut plan.settings)?;
                run::run(&plan, &reporter, &mut Unheard)?.out
            }
            Command::Score(arguments) => {
                let mut plan = arguments.settle()?;
                self.input(&mut plan.input);
                self.settings(&mut plan.settings)?;
                score::score(&plan, &reporter)?.out
            }
            Command::Sweep(arguments) => {
                let mut plan = arguments.settle()?;
                self.input(&mut plan.input);
                self.job(&mut plan.command, &mut plan.model, &mut plan.destination)?;
                sweep::sweep(&plan, self.terminal)?.out
            }
            Command::Record(arguments) => {
                let mut plan = arguments.settle()?;
                match &mut plan.tokens {
                    Tokens::Own(input) => self.input(input),
                    tokens => *tokens = Tokens::Given(Input::plain(InputSource::File(self.earlier.input()))),
                }
                plan.ignore_eos |= plan.goldens.take().is_some();
                self.settings(&mut plan.settings)?;
                record::record(&plan, &reporter)?.out
            }
            _ => bail!("its command is not that of its job"),
        })
    }
}

pub fn run(Arguments { folder, model, out, force, json, limits }: Arguments, terminal: &Terminal) -> Result<Outcome> {
    let earlier = Earlier::open(&folder)?;
    terminal.note(&format!("Repeating: {}", earlier.command.join(" ")));
    let redirection = Redirection { earlier, folder, model, out, force, limits: limits.settle(), terminal };
    let summary = redirection.earlier.compare(redirection.run()?.as_ref())?;
    if json {
        terminal.print_json(&summary)?;
    } else {
        let files = counted(summary.files, "file");
        let finding = match summary.different.len() {
            0 => format!("The results are the same, in all {files}."),
            count => list(&format!("The results are DIFFERENT, in {count} of {files}:"), &summary.different),
        };
        terminal.print(&paragraphs(&[finding, list("Not as before:", &summary.changes)]));
        terminal.note_results(&summary.out);
    }
    Ok(Outcome::of_gate(summary.same))
}
