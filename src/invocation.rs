//! A command line as a run folder records it.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

/// These flags say only where, how fast or in how many parts a job runs, so a recipe leaves them out.
const CIRCUMSTANTIAL: [&str; 7] = ["out", "force", "restart", "json", "threads", "cache_mib", "shard"];

#[derive(Clone)]
pub struct Invocation {
    /// The command as it was typed, but without the program's path, which could name the user in a shared folder.
    pub command: Vec<String>,
    /// The arguments that decide the results, in the order in which they were typed.
    pub recipe: Vec<String>,
}

impl Invocation {
    /// `matches` are what `definition` made of `typed`, which begins with the program.
    pub fn new(typed: impl IntoIterator<Item = String>, definition: &Command, matches: &ArgMatches) -> Self {
        let command = ["kengine".to_owned()].into_iter().chain(typed.into_iter().skip(1)).collect();
        let mut recipe = vec!["kengine".to_owned()];
        if let Some((name, matches)) = matches.subcommand() {
            let arguments = definition.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
            let mut given: Vec<_> = arguments.flat_map(|argument| occurrences(argument, matches)).collect();
            given.sort();
            recipe.push(name.into());
            recipe.extend(given.into_iter().flat_map(|(_, words)| words));
        }
        Self { command, recipe }
    }
}

/// The place and the words of each use of an argument that belongs in a recipe.
fn occurrences(argument: &Arg, matches: &ArgMatches) -> Vec<(usize, Vec<String>)> {
    let id = argument.get_id().as_str();
    if CIRCUMSTANTIAL.contains(&id)
        || !matches.try_contains_id(id).unwrap_or(false)
        || matches.value_source(id) != Some(ValueSource::CommandLine)
    {
        return Vec::new();
    }
    let spell = |value: &std::ffi::OsStr| match (argument.get_long(), value.to_string_lossy()) {
        (None, value) => vec![value.into()],
        (Some(flag), _) if !argument.get_action().takes_values() => vec![format!("--{flag}")],
        // A value that looks like a flag is read as a value only if it is joined to its own.
        (Some(flag), value) if value.starts_with('-') && value != "-" => vec![format!("--{flag}={value}")],
        (Some(flag), value) => vec![format!("--{flag}"), value.into()],
    };
    matches.indices_of(id).into_iter().flatten().zip(matches.get_raw(id).into_iter().flatten().map(spell)).collect()
}
