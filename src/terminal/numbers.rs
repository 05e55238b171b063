//! Figures as people read them. The files have all their digits.

pub const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// Past this many experts a bar for each would not fit a line.
pub const MAX_BARS: usize = 128;
const NOT_MEASURED: &str = "-";

/// To four significant digits.
pub fn figure(value: impl Into<Option<f64>>) -> String {
    match value.into() {
        None => NOT_MEASURED.into(),
        Some(0.0) => "0".into(),
        Some(value) if (1e-3..1e6).contains(&value.abs()) => {
            format!("{value:.*}", (3.0 - value.abs().log10().floor()).max(0.0) as usize)
        }
        Some(value) => format!("{value:.3e}"),
    }
}

/// To three significant digits, in `units` that each are a thousand of the one before.
pub fn scaled(count: usize, units: [&str; 5]) -> String {
    let power = (count.max(1).ilog10() as usize / 3).min(units.len() - 1);
    let value = count as f64 / 1e3f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { usize::from(value < 10.0) + usize::from(value < 100.0) };
    format!("{value:.decimals$}{}", units[power])
}

pub fn percent(share: impl Into<Option<f64>>) -> String {
    share.into().map_or(NOT_MEASURED.into(), |share| format!("{:.1}%", 100.0 * share))
}

pub fn whole(count: Option<f64>) -> String {
    count.map_or(NOT_MEASURED.into(), |count| format!("{count:.0}"))
}

pub fn interval(low: Option<f64>, high: Option<f64>) -> String {
    low.zip(high).map_or(NOT_MEASURED.into(), |(low, high)| format!("{} to {}", figure(low), figure(high)))
}
