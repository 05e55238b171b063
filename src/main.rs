//! The command line: arguments, then a validated plan, one call into `study`, and printing.

mod arguments;
mod commands;
mod examples;
mod reading;
mod terminal;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use kengine_study::signals;

use terminal::Terminal;

const ERROR: u8 = 2;

/// The exit code of a command that ran to its end.
#[derive(Clone, Copy)]
enum Outcome {
    Success = 0,
    FailedGate = 1,
}

/// Runs Mixture-of-Experts language models with sandboxed WASM probes.
#[derive(Parser)]
#[command(name = "kengine", version, max_term_width = 120)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Generate text, with probes watching or rewriting the forward pass
    Run(commands::run::Arguments),
    /// Measure how well the model predicts text, and what probes do to that
    Score(commands::score::Arguments),
    /// Run a colibri ablation manifest
    Ablate(commands::ablate::Arguments),
    /// Map what each expert causes over a corpus
    Sweep(commands::sweep::Arguments),
    /// Put the shards of a sweep or a score together
    Merge(commands::merge::Arguments),
    /// Write a smaller checkpoint, without the experts that a sweep ranks lowest
    Prune(commands::prune::Arguments),
    /// Save a greedy run with its logits, routes and stages, or walk another run's tokens
    Record(commands::record::Arguments),
    /// Find where two runs diverge, and whether it matters. Exits with 1 unless the gate passes
    Compare(commands::compare::Arguments),
    /// Find which operation causes a divergence, and which repair would clear it
    Explain(commands::explain::Arguments),
    /// Write a run folder's report.html again
    Report(commands::report::Arguments),
    /// Repeat a run from its folder, and say whether the results are the same
    Rerun(commands::rerun::Arguments),
    /// Show what a model is and what it needs
    #[command(subcommand)]
    Model(commands::model::Command),
    /// Write, check, inspect and share probes
    #[command(subcommand)]
    Probe(commands::probe::Command),
    /// Print a shell's completions, to be sourced from its start-up file
    Completions { shell: clap_complete::Shell },
}

impl Outcome {
    fn of_gate(has_passed: bool) -> Self {
        if has_passed { Self::Success } else { Self::FailedGate }
    }
}

fn main() -> ExitCode {
    let terminal = Terminal::new();
    let mut typed: Vec<_> = std::env::args_os().collect();
    // Scripts for colibri set its variables and pass no command.
    let is_own_flag = |word: &str| word.starts_with("--") && !["--help", "--version"].contains(&word);
    if typed.get(1).is_none_or(|word| is_own_flag(&word.to_string_lossy())) && commands::ablate::is_asked_for() {
        typed.insert(typed.len().min(1), "ablate".into());
    }
    let matches = examples::added_to(Arguments::command()).try_get_matches_from(typed);
    let outcome = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(Arguments { command }) => signals::listen().and_then(|()| dispatch(command, &terminal)),
        Err(error) if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) => Err(anyhow::anyhow!(one_line(&error))),
    };
    match outcome.and_then(|outcome| terminal.check_output().map(|()| outcome)) {
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => {
            terminal.fail(&format!("{error:#}"));
            ExitCode::from(signals::exit_status().unwrap_or(ERROR))
        }
    }
}

fn dispatch(command: Command, terminal: &Terminal) -> anyhow::Result<Outcome> {
    match command {
        Command::Run(arguments) => commands::run::run(arguments, terminal)?,
        Command::Score(arguments) => commands::score::run(arguments, terminal)?,
        Command::Ablate(arguments) => commands::ablate::run(arguments, terminal)?,
        Command::Sweep(arguments) => commands::sweep::run(arguments, terminal)?,
        Command::Merge(arguments) => commands::merge::run(arguments, terminal)?,
        Command::Report(arguments) => commands::report::run(arguments, terminal)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "kengine", &mut script);
            terminal.print(String::from_utf8_lossy(&script).trim_end());
        }
        Command::Prune(arguments) => commands::prune::run(arguments, terminal)?,
        Command::Record(arguments) => commands::record::run(arguments, terminal)?,
        Command::Compare(arguments) => return commands::compare::run(arguments, terminal),
        Command::Explain(arguments) => commands::explain::run(arguments, terminal)?,
        Command::Rerun(arguments) => return commands::rerun::run(arguments, terminal),
        Command::Probe(command) => return commands::probe::run(command, terminal),
        Command::Model(command) => return commands::model::run(command, terminal),
    }
    Ok(Outcome::Success)
}

/// clap's message and its tips, without the usage.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let is_cause =
        |paragraph: &&str| !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more information");
    let paragraphs = text.trim_start_matches("error: ").split("\n\n").take_while(is_cause);
    paragraphs
        .map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}
