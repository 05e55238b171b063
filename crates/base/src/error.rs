//! The kinds of failure that a caller may want to tell apart.
//!
//! Errors are `anyhow` errors, whose messages are for people. The part of kengine that knows the kind of an error
//! attaches it, and the kind survives any context that is added later.

use std::fmt;

use anyhow::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A setting, an item or a stored run is wrong. An error with no other kind has this one.
    Input,
    /// The model cannot be found or run, or its weights are damaged or have changed.
    Model,
    /// A probe failed, passed a limit or made a bad edit.
    Probe,
    /// An output was refused or could not be written.
    Output,
    OutOfMemory,
    Interrupted,
}

#[derive(Debug)]
struct Classified {
    kind: ErrorKind,
    message: String,
}

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Classified {}

impl ErrorKind {
    pub fn of(error: &Error) -> Self {
        error.downcast_ref::<Classified>().map_or(Self::Input, |classified| classified.kind)
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        Error::new(Classified { kind: self, message: message.into() })
    }
}

pub trait Classify {
    /// Gives an error this kind, unless code nearer to the cause has given it one.
    fn classify(self, kind: ErrorKind) -> Self;
}

impl<T> Classify for Result<T> {
    fn classify(self, kind: ErrorKind) -> Self {
        self.map_err(|error| if error.is::<Classified>() { error } else { kind.error(format!("{error:#}")) })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn the_innermost_kind_and_the_whole_message_survive() {
        let inner: Result<()> = Err(anyhow!("it crashed")).context("probe mine").classify(ErrorKind::Probe);
        let error = inner.context("line 3").classify(ErrorKind::Model).unwrap_err();
        assert_eq!(ErrorKind::of(&error), ErrorKind::Probe);
        assert_eq!(format!("{error:#}"), "line 3: probe mine: it crashed");
        assert_eq!(ErrorKind::of(&anyhow!("no items")), ErrorKind::Input);
    }
}
