//! How the user's set ranks among random sets, by KL.

use kengine_corpus::Group;
use serde::Serialize;

use super::figures::{Labelled, SetFigures};
use super::targets::Place;
use crate::statistics::median;

#[derive(Debug, Serialize)]
pub struct Together {
    #[serde(flatten)]
    pub whole: Standing,
    pub labels: Vec<Labelled<Standing>>,
}

/// The set's figures on some items, and its rank there. The `random` sets are drawn uniformly, and the `matched` sets
/// to have its routing frequency.
#[derive(Debug, Serialize)]
pub struct Standing {
    #[serde(flatten)]
    pub set: SetFigures,
    pub random_sets: usize,
    pub random_median_kl: Option<f64>,
    pub random_as_strong: Option<usize>,
    /// The chance that a random set ranks as high: `(1 + random_as_strong) / (1 + random_sets)`.
    pub p_value: Option<f64>,
    pub random_median_frequency: Option<f64>,
    pub matched_sets: usize,
    pub matched_median_kl: Option<f64>,
    pub matched_as_strong: Option<usize>,
    pub matched_p_value: Option<f64>,
    pub matched_median_frequency: Option<f64>,
}

struct Rank {
    sets: usize,
    median_kl: Option<f64>,
    as_strong: Option<usize>,
    p_value: Option<f64>,
    median_frequency: Option<f64>,
}

impl Rank {
    fn of(given: &SetFigures, others: &[&SetFigures]) -> Self {
        // A set that changed no token of these items had no effect on them.
        let (sets, kls) = (others.len(), others.iter().map(|set| set.impact.kl.unwrap_or(0.0)));
        let as_strong = given.impact.kl.filter(|_| sets > 0).map(|own| kls.clone().filter(|&kl| kl >= own).count());
        Self {
            sets,
            median_kl: median(kls),
            as_strong,
            p_value: as_strong.map(|as_strong| (1 + as_strong) as f64 / (1 + sets) as f64),
            median_frequency: median(others.iter().filter_map(|set| set.frequency)),
        }
    }
}

impl Together {
    /// Each of `sets` has its figures on the whole corpus, and then on each of `groups`. The user's set is the first.
    pub(super) fn of(sets: &[Vec<SetFigures>], places: &[Place], groups: &[Group]) -> Option<Self> {
        let given = sets.first()?;
        let standing = |part: usize| {
            let [random, matched] = [false, true].map(|is_matched| {
                let others = sets.iter().zip(places).skip(1).filter(|(_, place)| place.is_matched == is_matched);
                Rank::of(&given[part], &others.map(|(set, _)| &set[part]).collect::<Vec<_>>())
            });
            Standing {
                set: given[part].clone(),
                random_sets: random.sets,
                random_median_kl: random.median_kl,
                random_as_strong: random.as_strong,
                p_value: random.p_value,
                random_median_frequency: random.median_frequency,
                matched_sets: matched.sets,
                matched_median_kl: matched.median_kl,
                matched_as_strong: matched.as_strong,
                matched_p_value: matched.p_value,
                matched_median_frequency: matched.median_frequency,
            }
        };
        let labels = groups.iter().zip(1..).map(|(group, part)| Labelled::new(group, standing(part))).collect();
        Some(Self { whole: standing(0), labels })
    }
}
