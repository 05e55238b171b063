//! What every command is given, and what it returns.

use std::path::PathBuf;

use kengine_study::Session;

use crate::invocation::Invocation;
use crate::terminal::Terminal;

pub struct Context {
    pub session: Session,
    pub terminal: Terminal,
    pub invocation: Invocation,
    /// The Python extension that holds this program, if it is no binary.
    pub library: Option<PathBuf>,
}

/// The exit code of a command that ran to its end.
#[derive(Clone, Copy)]
pub enum Outcome {
    Success = 0,
    FailedGate = 1,
}

impl Outcome {
    pub fn of_gate(has_passed: bool) -> Self {
        if has_passed { Self::Success } else { Self::FailedGate }
    }
}
