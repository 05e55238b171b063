//! The command line: arguments, then a plan, one call into `study`, and printing.
//!
//! The Python package uses this crate for its `kengine` command, and to make plans with the same defaults and checks. Its
//! API is internal and not stable.

mod arguments;
mod commands;
mod examples;
mod invocation;
mod signals;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};
use kengine_base::setting::{self, Setting};
use kengine_study::Session;

pub use commands::{ParsedJob, open_run, parse_job};

use commands::{Arguments, Context, Outcome, one_line};
use invocation::Invocation;
use terminal::Terminal;

const ERROR: u8 = 2;

/// Runs a command and returns its exit status. `library` is the Python extension that holds this code, if one does.
pub fn main(words: Vec<OsString>, library: Option<PathBuf>) -> u8 {
    setting::spell_with(flag);
    let terminal = Terminal::new();
    match run(words, library, &terminal).and_then(|outcome| terminal.check_output().map(|()| outcome)) {
        Ok(outcome) => outcome as u8,
        Err(error) => {
            terminal.fail(&format!("{error:#}"));
            signals::exit_status().unwrap_or(ERROR)
        }
    }
}

fn run(mut typed: Vec<OsString>, library: Option<PathBuf>, terminal: &Terminal) -> Result<Outcome> {
    // Scripts for colibri set its variables and pass no command.
    let is_own_flag = |word: &str| word.starts_with("--") && !["--help", "--version"].contains(&word);
    let is_number = |word: &&OsString| word.to_str().is_some_and(|word| word.parse::<i64>().is_ok());
    // colibri's own arguments are the size of its cache and two numbers of bits, none of which applies here.
    let numbers = typed.iter().skip(1).take(3).take_while(is_number).count();
    if typed.get(1 + numbers).is_none_or(|word| is_own_flag(&word.to_string_lossy()))
        && commands::colibri_is_asked_for()
    {
        typed.splice(typed.len().min(1)..typed.len().min(1 + numbers), ["ablate".into()]);
    }
    let mut definition = examples::added_to(Arguments::command());
    let matches = definition.try_get_matches_from_mut(&typed);
    let (arguments, matches) = match matches.and_then(|matches| Ok((Arguments::from_arg_matches(&matches)?, matches))) {
        Ok(parsed) => parsed,
        Err(error) if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) => return Err(anyhow!(one_line(&error))),
    };
    let invocation = Invocation::new(typed.iter().map(|word| word.to_string_lossy().into()), &definition, &matches);
    let session = Session::new(terminal.reporter(), signals::listen()?);
    commands::dispatch(arguments.command, &Context { session, terminal: terminal.clone(), invocation, library })
}

/// How the libraries' messages name a setting here.
fn flag(setting: Setting) -> String {
    format!("--{}", setting.name().replace('_', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_that_a_message_names_is_a_flag() {
        let definition = Arguments::command();
        let arguments = definition.get_subcommands().flat_map(|command| command.get_arguments());
        let flags: Vec<String> = arguments.filter_map(|argument| Some(format!("--{}", argument.get_long()?))).collect();
        for &setting in setting::ALL {
            assert!(flags.contains(&flag(setting)), "{setting:?}");
        }
    }
}
