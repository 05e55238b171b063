//! Seeded draws, intervals and rank correlation.

mod bootstrap;
mod draws;
mod median;
mod spearman;

pub(crate) use bootstrap::{Interval, MIN_ITEMS, intervals, resample};
pub(crate) use draws::{Draws, Use};
pub(crate) use median::median;
pub(crate) use spearman::spearman;
