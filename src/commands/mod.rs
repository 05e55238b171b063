//! One file for each command: its flags, its plan, and how its summary is shown.

mod ablate;
mod compare;
mod context;
mod driver;
mod explain;
mod job;
mod merge;
mod model;
mod patch;
mod probe;
mod prune;
mod record;
mod report;
mod rerun;
mod run;
mod score;
mod stored;
mod sweep;
mod tokens;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

pub use ablate::is_asked_for as colibri_is_asked_for;
pub use context::{Context, Outcome};
pub use job::{ParsedJob, one_line, parse as parse_job};
pub use stored::open as open_run;

/// Runs Mixture-of-Experts language models with sandboxed WASM probes.
#[derive(Parser)]
#[command(name = "kengine", version, max_term_width = 120)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Generate text, with probes watching or rewriting the forward pass
    Run(run::Arguments),
    /// Measure how well the model predicts text, and what probes do to that
    Score(score::Arguments),
    /// Run a colibri ablation manifest
    Ablate(ablate::Arguments),
    /// Map what each expert causes over a corpus
    Sweep(sweep::Arguments),
    /// Find where a model carries a fact, by patching a prompt's activations with a donor's
    Patch(patch::Arguments),
    /// Put the shards of a sweep or a score together
    Merge(merge::Arguments),
    /// Write a smaller checkpoint, without the experts that a sweep ranks lowest
    Prune(prune::Arguments),
    /// Save a greedy run with its logits, routes and stages, or walk another run's tokens
    Record(record::Arguments),
    /// Find where two runs diverge, and whether it matters. Exits with 1 unless the gate passes
    Compare(compare::Arguments),
    /// Find which operation causes a divergence, and which repair would clear it
    Explain(explain::Arguments),
    /// Write a run folder's report.html again
    Report(report::Arguments),
    /// Repeat a run from its folder, and say whether the results are the same
    Rerun(rerun::Arguments),
    /// Show what a model is and what it needs
    #[command(subcommand)]
    Model(model::Command),
    /// Write, check, inspect and share probes
    #[command(subcommand)]
    Probe(probe::Command),
    /// Print a shell's completions, to be sourced from its start-up file
    Completions { shell: clap_complete::Shell },
    /// Print a job's plan for kengine-ray
    #[command(hide = true)]
    Plan(driver::PlanArguments),
    /// Run one shard of a plan for kengine-ray
    #[command(hide = true)]
    Exec(driver::ExecArguments),
}

pub fn dispatch(command: Command, context: &Context) -> Result<Outcome> {
    match command {
        Command::Run(arguments) => run::run(arguments, context)?,
        Command::Score(arguments) => score::run(arguments, context)?,
        Command::Ablate(arguments) => ablate::run(arguments, context)?,
        Command::Sweep(arguments) => sweep::run(arguments, context)?,
        Command::Patch(arguments) => patch::run(arguments, context)?,
        Command::Merge(arguments) => merge::run(arguments, context)?,
        Command::Prune(arguments) => prune::run(arguments, context)?,
        Command::Record(arguments) => record::run(arguments, context)?,
        Command::Compare(arguments) => return compare::run(arguments, context),
        Command::Explain(arguments) => explain::run(arguments, context)?,
        Command::Report(arguments) => report::run(arguments, context)?,
        Command::Rerun(arguments) => return rerun::run(arguments, context),
        Command::Model(command) => return model::run(command, context),
        Command::Probe(command) => return probe::run(command, context),
        Command::Completions { shell } => {
            let (mut script, all) = (Vec::new(), Arguments::command());
            let offered = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
            let mut offered = clap::Command::new("kengine").version(env!("CARGO_PKG_VERSION")).subcommands(offered);
            clap_complete::generate(shell, &mut offered, "kengine", &mut script);
            context.terminal.print(String::from_utf8_lossy(&script).trim_end());
        }
        Command::Plan(arguments) => driver::plan(arguments, context)?,
        Command::Exec(arguments) => driver::exec(arguments, context)?,
    }
    Ok(Outcome::Success)
}
