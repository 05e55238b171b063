//! From the words of a job's command to its plan, without running it.

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use kengine_store::Destination;
use kengine_store::plan::Plan;

use super::{compare, explain, patch, prune, record, run, score, sweep};
use crate::invocation::Invocation;

/// The commands that write a run folder. They take the very flags that they take at the top level.
#[derive(Parser)]
#[command(name = "kengine")]
enum Job {
    Run(run::Arguments),
    Score(score::Arguments),
    Sweep(sweep::Arguments),
    Record(record::Arguments),
    Compare(compare::Arguments),
    Explain(explain::Arguments),
    Prune(prune::Arguments),
    Patch(patch::Arguments),
}

pub struct ParsedJob {
    pub plan: Plan,
    pub destination: Destination,
    /// Whether the summary is to be printed as JSON.
    pub json: bool,
}

/// `words` begin with the program.
pub fn parse(words: &[String]) -> Result<ParsedJob> {
    let (mut definition, explained) = (Job::command(), |error| anyhow!(one_line(&error)));
    let matches = definition.try_get_matches_from_mut(words).map_err(explained)?;
    for flag in ["show_tokens", "dry_run"] {
        let is_given = |(_, own): (&str, &ArgMatches)| matches!(own.try_get_one(flag), Ok(Some(&true)));
        ensure!(
            !matches.subcommand().is_some_and(is_given),
            "--{} is no job: give it to kengine itself",
            flag.replace('_', "-")
        );
    }
    let (folder, plan, restart) = match Job::from_arg_matches(&matches).map_err(explained)? {
        Job::Run(arguments) => (arguments.folder(), Plan::Run(arguments.settle()), false),
        Job::Score(arguments) => (arguments.folder(), Plan::Score(arguments.settle()?), false),
        Job::Sweep(arguments @ sweep::Arguments { restart, .. }) => {
            (arguments.folder(), Plan::Sweep(arguments.settle()?), restart)
        }
        Job::Record(arguments) => (arguments.folder(), Plan::Record(arguments.settle()), false),
        Job::Patch(arguments) => (arguments.folder(), Plan::Patch(arguments.settle()?), false),
        Job::Compare(arguments) => (arguments.folder(), Plan::Compare(arguments.settle()), false),
        Job::Explain(arguments) => (arguments.folder(), Plan::Explain(Box::new(arguments.settle())), false),
        Job::Prune(arguments @ prune::Arguments { restart, .. }) => {
            (arguments.folder(), Plan::Prune(arguments.settle()?), restart)
        }
    };
    let destination = folder.destination(&Invocation::new(words.iter().cloned(), &definition, &matches));
    Ok(ParsedJob { plan, destination: Destination { restart, ..destination }, json: folder.json })
}

/// Returns clap's message and its tips, without the usage.
pub fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let is_cause =
        |paragraph: &&str| !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more information");
    let paragraphs = text.trim_start_matches("error: ").split("\n\n").take_while(is_cause);
    paragraphs
        .map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}
