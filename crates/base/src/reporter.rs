//! How a job tells the user what is going on. Any text that a reporter gets may hold control codes.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Items,
    Tokens,
    /// Tokens whose total is only an upper limit, since a generation may end early.
    TokensAtMost,
    /// The amounts have no unit, so only the share that is done means something.
    Work,
}

/// Receives a job's notes and progress. Every method does nothing by default.
pub trait Reporter: Send + Sync {
    fn note(&self, _message: &str) {}

    /// The job has begun to write files. From now on it should be cancelled and not killed, so that it can close them.
    fn outputs_opened(&self) {}

    /// Starts a task. `done` is the amount that an earlier attempt left finished.
    fn task_begins(&self, _title: &str, _unit: Unit, _done: u64, _total: u64) {}

    fn task_reaches(&self, _done: u64) {}

    /// A task whose units differ in cost gives its own estimate of the time left, or `None` while it has none.
    /// Without this call, a reporter may assume that all units take equally long.
    fn task_needs(&self, _left: Option<Duration>) {}

    fn task_ends(&self) {}

    /// Fails if the user has asked to stop. A download looks here, since it has no cancel token.
    fn check_wanted(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

/// A reporter that shows nothing.
pub struct Silent;

impl Reporter for Silent {}
