//! Seeded draws, intervals, quantiles and rank correlation.

mod bootstrap;
mod draws;
mod quantiles;
mod spearman;

pub(crate) use bootstrap::{Interval, MIN_ITEMS, intervals, resample};
pub(crate) use draws::{Draws, Use};
pub(crate) use quantiles::{median, quantile};
pub(crate) use spearman::spearman;
