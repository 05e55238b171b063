//! Teacher-forced measurement, which `score`, `ablate`, `sweep` and `prune` share.

mod change;
mod untouched;
mod walker;

pub(crate) use change::Change;
pub(crate) use untouched::Untouched;
pub(crate) use walker::{Scored, Walker};
