//! Teacher-forced measurement, which `score`, `ablate`, `sweep`, `patch` and `prune` share.

mod baseline;
mod change;
mod recompute;
mod site_filter;
mod untouched;
mod walker;

pub(crate) use baseline::{Baseline, Needs};
pub(crate) use change::Change;
pub(crate) use recompute::{Recomputation, Task};
pub(crate) use site_filter::SiteFilter;
pub(crate) use untouched::Untouched;
pub(crate) use walker::{Scored, Walker, uniforms};
