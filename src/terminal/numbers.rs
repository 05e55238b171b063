//! Figures as people read them. The files have all their digits.

pub use kengine_base::{NOT_MEASURED, figure, percent};

pub const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Past this many experts a bar for each would not fit a line.
pub const MAX_BARS: usize = 128;

/// To three significant digits, in `units` that each are a thousand of the one before.
pub fn scaled(count: usize, units: [&str; 5]) -> String {
    let power = (count.max(1).ilog10() as usize / 3).min(units.len() - 1);
    let value = count as f64 / 1e3f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { usize::from(value < 10.0) + usize::from(value < 100.0) };
    format!("{value:.decimals$}{}", units[power])
}

pub fn whole(count: Option<f64>) -> String {
    count.map_or(NOT_MEASURED.into(), |count| format!("{count:.0}"))
}

pub fn interval(low: Option<f64>, high: Option<f64>) -> String {
    low.zip(high).map_or(NOT_MEASURED.into(), |(low, high)| format!("{} to {}", figure(low), figure(high)))
}
