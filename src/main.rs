//! The command line: arguments, then a plan, one call into `study`, and printing.

mod arguments;
mod commands;
mod examples;
mod invocation;
mod signals;
mod terminal;

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};
use kengine_base::setting::{self, Setting};
use kengine_study::Session;

use commands::{Arguments, Context, Outcome, one_line};
use invocation::Invocation;
use terminal::Terminal;

const ERROR: u8 = 2;

fn main() -> ExitCode {
    setting::spell_with(flag);
    let terminal = Terminal::new();
    match run(&terminal).and_then(|outcome| terminal.check_output().map(|()| outcome)) {
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => {
            terminal.fail(&format!("{error:#}"));
            ExitCode::from(signals::exit_status().unwrap_or(ERROR))
        }
    }
}

fn run(terminal: &Terminal) -> Result<Outcome> {
    let mut typed: Vec<_> = std::env::args_os().collect();
    // Scripts for colibri set its variables and pass no command.
    let is_own_flag = |word: &str| word.starts_with("--") && !["--help", "--version"].contains(&word);
    if typed.get(1).is_none_or(|word| is_own_flag(&word.to_string_lossy())) && commands::colibri_is_asked_for() {
        typed.insert(typed.len().min(1), "ablate".into());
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
    commands::dispatch(arguments.command, &Context { session, terminal: terminal.clone(), invocation })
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
