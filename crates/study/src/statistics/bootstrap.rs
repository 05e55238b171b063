//! 95% intervals for a mean over tokens, by resampling whole items, whose tokens are not independent.

use super::{Draws, Use};

const RESAMPLES: usize = 2000;

/// One in this many resampled figures lies beyond each end of an interval.
const TAIL: usize = 40;

pub(crate) const MIN_ITEMS: usize = 5;

/// The ends of a 95% interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// Returns the percentile interval of `figures`, which has one figure for each resample.
    pub fn of(mut figures: Vec<f64>) -> Self {
        let (count, tail) = (figures.len(), figures.len() / TAIL);
        let [low, high] = [tail, count - 1 - tail].map(|rank| *figures.select_nth_unstable_by(rank, f64::total_cmp).1);
        Self { low, high }
    }
}

/// Calls `visit` for each resample of `count` units, with how often each unit was drawn.
pub(crate) fn resample(count: usize, seed: u64, mut visit: impl FnMut(&[f64])) {
    let (mut draws, mut counts) = (Draws::new(seed, Use::Bootstrap, [0, 0]), vec![0.0; count]);
    for _ in 0..RESAMPLES {
        counts.fill(0.0);
        (0..count).for_each(|_| counts[draws.below(count)] += 1.0);
        visit(&counts);
    }
}

/// Returns an interval for the mean per token of each series. `tokens` has each item's number of scored tokens, and a
/// series has each item's sum over those tokens. All series use the same resamples, so an interval does not depend on
/// the other series.
pub(crate) fn intervals(tokens: &[f64], series: &[Vec<f64>], seed: u64) -> Vec<Option<Interval>> {
    if tokens.len() < MIN_ITEMS {
        return vec![None; series.len()];
    }
    let mut means = vec![Vec::with_capacity(RESAMPLES); series.len()];
    resample(tokens.len(), seed, |counts| {
        let total = |values: &[f64]| values.iter().zip(counts).map(|(value, count)| value * count).sum::<f64>();
        let scored = total(tokens);
        means.iter_mut().zip(series).for_each(|(means, sums)| means.push(total(sums) / scored));
    });
    means.into_iter().map(|means| Some(Interval::of(means))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_95_in_100_intervals_cover_the_true_mean() {
        let mut draws = Draws::new(9, Use::Set, [0, 0]);
        let tokens: Vec<f64> = (0..80).map(|_| (1 + draws.below(30)) as f64).collect();
        // An item's tokens share an effect from 0 to 2, so the true mean is 1.
        let mut corpus = || tokens.iter().map(|count| count * draws.below(2001) as f64 / 1000.0).collect();
        let series: Vec<Vec<f64>> = (0..1000).map(|_| corpus()).collect();
        let found = intervals(&tokens, &series, 0);
        let covered = found.iter().flatten().filter(|Interval { low, high }| (*low..*high).contains(&1.0)).count();
        assert!((920..=970).contains(&covered), "{covered}");
        assert_eq!(intervals(&tokens, &series[7..8], 0), found[7..8]);
        assert_ne!(intervals(&tokens, &series[7..8], 1), found[7..8]);
    }

    #[test]
    fn there_is_none_under_five_items() {
        assert_eq!(intervals(&[2.0; 4], &[vec![1.0; 4]], 0), [None]);
        assert_eq!(intervals(&[2.0; 5], &[vec![1.0; 5]], 0), [Some(Interval { low: 0.5, high: 0.5 })]);
    }
}
