//! Seeded draws, intervals and rank correlation.

mod bootstrap;
mod draws;
mod spearman;

pub(crate) use bootstrap::{Interval, intervals, resample};
pub(crate) use draws::{Draws, Use};
pub(crate) use spearman::spearman;
