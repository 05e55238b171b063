//! What remains of the divergence once some operations are the reference's, and how sure that figure is.

use kengine_engine::Operation;
use kengine_store::Schema;
use kengine_store::plan::Repair;
use serde::Serialize;

use crate::compare::{Tally, tally_schema};
use crate::statistics::{Interval, resample};

pub(super) const ALL: &str = "all";

/// Fewer decode positions than this give no interval and no verdict. Without a KL, as many flips are needed.
pub(super) const MIN_POSITIONS: usize = 10;

#[derive(Debug, Serialize)]
pub struct RepairRow {
    pub repair: String,
    /// Where the row comes from: a "rerun" by kengine, or a "recording".
    pub source: &'static str,
    #[serde(flatten)]
    pub tally: Tally,
    /// The share of the unrepaired KL that is left, or of the flips if there is no KL.
    pub remaining: Option<f64>,
    /// The lower end of the 95% interval of `remaining`.
    pub remaining_low: Option<f64>,
    /// The upper end of that interval.
    pub remaining_high: Option<f64>,
    /// The share of the median position's KL that is left, and the ends of its 95% interval.
    pub median_remaining: Option<f64>,
    pub median_remaining_low: Option<f64>,
    pub median_remaining_high: Option<f64>,
    /// How many kinds of operation the row repairs, as far as its name says.
    #[serde(skip)]
    pub(super) kinds: usize,
}

/// The share of a figure that a repair leaves, with its interval.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub value: f64,
    pub interval: Interval,
}

pub(super) fn name_of(kinds: &[Operation]) -> String {
    match kinds.len() {
        0 => Repair::NONE.into(),
        count if count == Operation::ALL.len() => ALL.into(),
        _ => kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join("+"),
    }
}

impl RepairRow {
    pub(super) fn new(repair: String, source: &'static str, tally: Tally, unrepaired: &Tally) -> Self {
        let (remaining, mean, median) = match (unrepaired.kl, tally.kl, unrepaired.flips) {
            (Some(before), Some(after), _) if before > 0.0 => {
                let (before_each, after_each) = (&unrepaired.kls, &tally.kls);
                (Some(after / before), share(before_each, after_each, total), share(before_each, after_each, median))
            }
            (None, _, Some(before @ MIN_POSITIONS..)) => {
                let remaining = tally.flips.map(|flips| flips as f64 / before as f64);
                (remaining, share(&unrepaired.flipped, &tally.flipped, total), None)
            }
            _ => (None, None, None),
        };
        let kinds = match (repair.as_str(), repair.parse()) {
            (Repair::NONE, _) => 0,
            (ALL, _) => Operation::ALL.len(),
            (_, Ok(Repair::Kinds(kinds))) => kinds.len(),
            _ => 1,
        };
        let (remaining_low, remaining_high) = mean.map(|mean| (mean.interval.low, mean.interval.high)).unzip();
        Self {
            repair,
            source,
            tally,
            remaining,
            remaining_low,
            remaining_high,
            median_remaining: median.map(|median| median.value),
            median_remaining_low: median.map(|median| median.interval.low),
            median_remaining_high: median.map(|median| median.interval.high),
            kinds,
        }
    }

    /// Returns the share that remains, if it has an interval.
    pub(super) fn mean(&self) -> Option<Share> {
        Some(Share {
            value: self.remaining?,
            interval: Interval { low: self.remaining_low?, high: self.remaining_high? },
        })
    }

    pub(super) fn median(&self) -> Option<Share> {
        Some(Share {
            value: self.median_remaining?,
            interval: Interval { low: self.median_remaining_low?, high: self.median_remaining_high? },
        })
    }

    pub(super) fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("repair", |row| row.repair.clone())
            .column("source", |row| row.source)
            .column("compared", |row| row.tally.compared)
            .include(tally_schema(), |row| &row.tally)
            .column("remaining", |row| row.remaining)
            .column("remaining_low", |row| row.remaining_low)
            .column("remaining_high", |row| row.remaining_high)
            .column("median_remaining", |row| row.median_remaining)
            .column("median_remaining_low", |row| row.median_remaining_low)
            .column("median_remaining_high", |row| row.median_remaining_high)
    }
}

/// Each position's value with its index, in ascending order of the values.
type Sorted = [(f64, usize)];

/// Returns the ratio of a `statistic` after a repair to that before it. The interval comes from resampling the same
/// positions on both sides, so it is wide if one position accounts for most of the divergence.
fn share(before: &[f64], after: &[f64], statistic: fn(&Sorted, &[f64]) -> f64) -> Option<Share> {
    if before.len() < MIN_POSITIONS || before.len() != after.len() {
        return None;
    }
    let [before, after] = [before, after].map(|values| {
        let mut sorted: Vec<(f64, usize)> = values.iter().copied().zip(0..).collect();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        sorted
    });
    let ratio = |counts: &[f64]| {
        let (before, after) = (statistic(&before, counts), statistic(&after, counts));
        // Positions that did not diverge cannot show that anything was repaired.
        if before == 0.0 && after == 0.0 { 1.0 } else { after / before }
    };
    let mut ratios = Vec::new();
    resample(before.len(), 0, |counts| ratios.push(ratio(counts)));
    Some(Share { value: ratio(&vec![1.0; before.len()]), interval: Interval::of(ratios) })
}

fn total(values: &Sorted, counts: &[f64]) -> f64 {
    values.iter().map(|&(value, position)| value * counts[position]).sum()
}

/// Returns the median of a resample. Of an even number of values, this is the upper of the middle two.
fn median(values: &Sorted, counts: &[f64]) -> f64 {
    let mut left = (values.len() / 2) as f64;
    let is_middle = |&&(_, position): &&(f64, usize)| {
        left -= counts[position];
        left < 0.0
    };
    values.iter().find(is_middle).map_or(0.0, |&(value, _)| value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::statistics::{Draws, Use};

    #[test]
    fn intervals_cover_the_true_share_and_one_large_position_widens_them() {
        let mut draws = Draws::new(3, Use::Set, [0, 0]);
        let mut uniform = |scale: f64| Vec::from_iter((0..60).map(|_| scale * draws.below(1000) as f64));
        let covers = |share: Share| (share.interval.low..=share.interval.high).contains(&0.3);
        let covered = (0..200).filter(|_| covers(share(&uniform(1.0), &uniform(0.3), total).unwrap())).count();
        assert!((180..=198).contains(&covered), "{covered}");

        let mut before = vec![1.0; 24];
        before[7] = 1000.0;
        let lucky = share(&before, &[1.0; 24], total).unwrap();
        assert_eq!((lucky.value, lucky.interval.high), (24.0 / 1023.0, 1.0));
        assert_eq!(share(&before, &[0.5; 24], median).unwrap().interval, Interval { low: 0.5, high: 0.5 });
        assert!(share(&before[..9], &[1.0; 9], total).is_none());
    }
}
