//! The warnings that both the terminal and the report give. Each is worded only here, and has no full stop.

use crate::plan::Design;

/// A bootstrap over a smaller sample than this misses too much of a heavy tail.
const FEW_SAMPLES: usize = 30;

/// The matched sets' frequency may differ from the given set's by this share without a warning.
const MAX_FREQUENCY_GAP: f64 = 0.1;

/// A REAP score over this many times the median of its layer suggests a super expert. Granite's two score 23 to 1,400
/// times the median, depending on the text, and its other experts under 10 times.
pub const SUPER_EXPERT_REAP: f64 = 20.0;

pub const TOKEN_SCOPE: &str = "Token scope understates an expert that acts through later tokens";
pub const UNCHECKED: &str = "These are estimates, and nothing has checked them on this model";

pub fn few_samples(design: &Design) -> Option<String> {
    let is_few = design.samples.is_some_and(|samples| samples < FEW_SAMPLES);
    is_few.then(|| format!("under {FEW_SAMPLES} samples, the intervals are too narrow"))
}

pub fn unobserved(unobserved: usize, cells: usize) -> Option<String> {
    (unobserved > 0)
        .then(|| format!("{unobserved} of {cells} cells are unobserved: this corpus says nothing about them"))
}

/// Warns of super experts whose effect was not measured exactly at sequence scope. Each is a layer and an expert.
pub fn super_experts(cells: &[[usize; 2]]) -> Option<String> {
    let cells: Vec<String> = cells.iter().map(|[layer, expert]| format!("{layer}:{expert}")).collect();
    (!cells.is_empty()).then(|| {
        format!(
            "The figures of {} may be thousands of times too small, since a REAP score over {SUPER_EXPERT_REAP} times \
             the layer's median suggests a super expert. Measure such a cell exactly, at sequence scope",
            cells.join(", ")
        )
    })
}

/// Warns if the median matched set is chosen much more or less often than the given set.
pub fn poorly_matched(given_frequency: f64, matched_frequency: f64) -> Option<String> {
    let ratio = matched_frequency / given_frequency;
    (ratio.is_finite() && (ratio - 1.0).abs() > MAX_FREQUENCY_GAP).then(|| {
        format!(
            "the set's experts have few equals in frequency. The median matched set gets {ratio:.2} times its tokens, \
             so the matched p-value does not rule frequency out"
        )
    })
}

/// Warns of effects that were measured in less than f32. `precision` is spelt as in `run.json`.
pub fn rounding(precision: &str) -> Option<String> {
    let name = ["int8", "bf16"].into_iter().find(|name| precision.contains(name))?;
    Some(format!("{name} rounding adds to every effect, and can outweigh one expert's. Use f32 to measure small ones"))
}
