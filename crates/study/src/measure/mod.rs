//! Teacher-forced measurement, which `score`, `ablate`, `sweep` and `prune` share.

mod prediction;
mod untouched;
mod walker;

pub(crate) use prediction::{Change, Prediction};
pub(crate) use untouched::Untouched;
pub(crate) use walker::{Scored, Walker};
