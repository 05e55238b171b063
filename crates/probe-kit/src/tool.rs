//! Runs one program of a language's toolchain.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::Reporter;

/// Only this many of the last lines of a toolchain's messages are shown.
const SHOWN_LINES: usize = 200;

/// Runs a tool and returns its stdout. If the tool is missing, the error ends with the advice in `install`.
pub(crate) fn run(command: &mut Command, install: &str, reporter: &dyn Reporter) -> Result<String> {
    let tool = command.get_program().to_string_lossy().into_owned();
    let output = match command.stdin(Stdio::null()).env_remove("RUST_BACKTRACE").output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{tool} is not on the PATH. Install it with: {install}")
        }
        output => output.with_context(|| format!("cannot run {tool}"))?,
    };
    let messages = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() || messages.contains("warning") {
        let lines: Vec<&str> = messages.lines().collect();
        lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().for_each(|line| reporter.note(line));
    }
    ensure!(output.status.success(), "{tool} failed; its messages are above");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
