//! Ranks the cells by how much more they matter for one value of a label than for all other items.

use anyhow::Result;
use kengine_store::names::CONTRASTS;
use kengine_store::plan::{Method, Scope};
use kengine_store::{Basis, Schema};
use serde::Serialize;

use super::figures::Labelled;
use super::figures::is_lone_sample;
use super::round::Round;
use super::schemas::labelled;
use super::sums::Effect;
use super::tables::{RECORDS_AT_ONCE, Results};
use crate::statistics::{Interval, MIN_ITEMS, resample};

/// The summary lists this many cells for each value.
const STRONGEST: usize = 5;

/// The resampled contrasts of about this many pairs of a cell and a group are in memory at once.
const SERIES_AT_ONCE: usize = 4096;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Contrast {
    pub layer: usize,
    pub expert: usize,
    /// The cell with the largest contrast for this value has rank 1.
    pub rank: usize,
    /// The mean KL of the value's items, and of all others.
    pub kl: f64,
    pub rest_kl: f64,
    /// The difference of the two, with its 95% interval.
    pub contrast: f64,
    pub contrast_low: Option<f64>,
    pub contrast_high: Option<f64>,
    /// The method and the scope of the measurement that the contrast comes from.
    pub method: Method,
    pub scope: Scope,
    /// Whether either side rests on gradients, or on a sample of its tokens.
    pub is_estimate: bool,
    /// What `kl` rests on.
    #[serde(skip)]
    basis: Basis,
}

impl Contrast {
    fn cell(&self) -> (usize, usize) {
        (self.layer, self.expert)
    }
}

/// Adds a cell's second measurement to a group's contrasts, in place of the first, if the second is the one that counts.
fn add_check(contrasts: &mut Vec<Contrast>, check: Contrast) {
    match contrasts.iter_mut().find(|first| first.cell() == check.cell()) {
        Some(first) if first.basis.gives_way(Some(first.kl), Some(check.kl)) => *first = check,
        Some(_) => {}
        None => contrasts.push(check),
    }
}

/// A sum over a group's items, and over all other items.
#[derive(Clone, Copy)]
struct Split {
    own: f64,
    rest: f64,
}

impl Split {
    fn of(total: f64, items: &[usize], value: impl Fn(usize) -> f64) -> Self {
        let own: f64 = items.iter().map(|&item| value(item)).sum();
        Self { own, rest: total - own }
    }
}

impl Results<'_> {
    /// Writes the table `contrasts`, and returns its first rows for each group. `checks` measured some cells again.
    pub fn write_contrasts(&self, main: &Round, checks: &Round) -> Result<Vec<Labelled<Contrast>>> {
        let mut by_group = self.all_contrasts(main)?;
        for (contrasts, checks) in by_group.iter_mut().zip(self.all_contrasts(checks)?) {
            checks.into_iter().for_each(|check| add_check(contrasts, check));
        }
        let schema = Schema::<Contrast>::default()
            .column("layer", |row| row.layer)
            .column("expert", |row| row.expert)
            .column("rank", |row| row.rank)
            .column("kl", |row| row.kl)
            .column("rest_kl", |row| row.rest_kl)
            .column("contrast", |row| row.contrast)
            .column("contrast_low", |row| row.contrast_low)
            .column("contrast_high", |row| row.contrast_high)
            .column("method", |row| row.method.to_string())
            .column("scope", |row| row.scope.to_string())
            .column("is_estimate", |row| row.is_estimate);
        let (mut table, mut strongest) = (self.folder.table(CONTRASTS, labelled(schema))?, Vec::new());
        for (group, mut contrasts) in self.groups.iter().zip(by_group) {
            contrasts.sort_by(|a, b| b.contrast.total_cmp(&a.contrast));
            for (contrast, rank) in contrasts.into_iter().zip(1..) {
                let row = Labelled::new(group, Contrast { rank, ..contrast });
                table.push(&row)?;
                strongest.extend((rank <= STRONGEST).then_some(row));
            }
        }
        table.close().map(|()| strongest)
    }

    fn all_contrasts(&self, round: &Round) -> Result<Vec<Vec<Contrast>>> {
        let (mut by_group, targets) = (vec![Vec::new(); self.groups.len()], Vec::from_iter(0..round.targets.len()));
        let at_once = (RECORDS_AT_ONCE / self.sizes.len()).min(SERIES_AT_ONCE / self.groups.len()).max(1);
        for targets in targets.chunks(at_once) {
            by_group.iter_mut().zip(self.contrasts(round, targets)?).for_each(|(all, new)| all.extend(new));
        }
        Ok(by_group)
    }

    /// Returns each group's contrasts of `targets`. A target has none if its effect on either side is unknown.
    fn contrasts(&self, round: &Round, targets: &[usize]) -> Result<Vec<Vec<Contrast>>> {
        let effects: Vec<Vec<Effect>> =
            targets.iter().map(|&target| round.effects.row(target)).collect::<Result<_>>()?;
        let own = self.ledgers.items.own.clone();
        // Each item counts as often as `counts` says, which for a resample is how often it was drawn.
        let splits = |counts: &[f64], value: &dyn Fn(usize) -> f64| -> Vec<Split> {
            let counted = |item: usize| counts[item - own.start] * value(item);
            let total = own.clone().map(counted).sum();
            self.groups.iter().map(|group| Split::of(total, &group.items, counted)).collect()
        };
        let once = vec![1.0; own.len()];
        let samples: Vec<Vec<Sample>> = (effects.iter())
            .map(|effects| {
                let (changed, rerun) =
                    (splits(&once, &|item| effects[item].changed), splits(&once, &|item| effects[item].rerun));
                let items = splits(&once, &|item| f64::from(effects[item].rerun > 0.0));
                let sample = |((changed, rerun), items)| Sample { changed, rerun, items };
                changed.into_iter().zip(rerun).zip(items).map(sample).collect()
            })
            .collect();
        let weights: Vec<Vec<Option<Split>>> =
            samples.iter().map(|samples| samples.iter().map(|sample| sample.weights(round.scope)).collect()).collect();
        // The means by target and group are `None` where either side has no token or no weight.
        let means = |counts: &[f64]| -> Vec<Vec<Option<Split>>> {
            let tokens = splits(counts, &|item| self.sizes[item].scored as f64);
            let of_target = |(effects, weights): (&Vec<Effect>, &Vec<Option<Split>>)| {
                let mean = |((kl, weight), tokens): ((Split, &Option<Split>), &Split)| {
                    let weight = weight.filter(|_| tokens.own > 0.0 && tokens.rest > 0.0)?;
                    Some(Split {
                        own: kl.own * weight.own / tokens.own,
                        rest: kl.rest.max(0.0) * weight.rest / tokens.rest,
                    })
                };
                splits(counts, &|item| effects[item].kl).into_iter().zip(weights).zip(&tokens).map(mean).collect()
            };
            effects.iter().zip(&weights).map(of_target).collect()
        };
        let mut resampled = vec![vec![Vec::new(); self.groups.len()]; targets.len()];
        resample(own.len(), self.design.seed, |counts| {
            for (series, mean) in resampled.iter_mut().flatten().zip(means(counts).into_iter().flatten()) {
                series.extend(mean.map(|mean| mean.own - mean.rest));
            }
        });

        let mut by_group = vec![Vec::new(); self.groups.len()];
        for (((&target, means), resampled), samples) in targets.iter().zip(means(&once)).zip(resampled).zip(&samples) {
            let cell = round.targets[target].0[0];
            for (index, (group, series)) in self.groups.iter().zip(resampled).enumerate() {
                let Some(Split { own: kl, rest: rest_kl }) = means[index] else { continue };
                let [basis, rest_basis] = samples[index].bases(round);
                let fewest = group.items.len().min(own.len() - group.items.len());
                let has_interval = fewest >= MIN_ITEMS && !samples[index].has_lone_side(round.scope);
                let interval = has_interval.then(|| Interval::of(series));
                by_group[index].push(Contrast {
                    layer: cell.layer,
                    expert: cell.expert,
                    rank: 0,
                    kl,
                    rest_kl,
                    contrast: kl - rest_kl,
                    contrast_low: interval.map(|interval| interval.low),
                    contrast_high: interval.map(|interval| interval.high),
                    method: round.method,
                    scope: round.scope,
                    is_estimate: basis.is_estimate() || rest_basis.is_estimate(),
                    basis,
                });
            }
        }
        Ok(by_group)
    }
}

/// The tokens on each side that an ablation changes, and those of them that were computed again.
struct Sample {
    changed: Split,
    rerun: Split,
    /// The items that hold a token that was computed again.
    items: Split,
}

impl Sample {
    /// Returns the factors that scale each side's sums from the sampled tokens up to all changed ones. There are none
    /// if the cell is unobserved, or if a side has changed tokens and none was sampled.
    fn weights(&self, scope: Scope) -> Option<Split> {
        let Self { changed, rerun, .. } = self;
        let weight = |changed: f64, rerun: f64| match scope {
            Scope::Token if changed > 0.0 => (rerun > 0.0).then(|| changed / rerun),
            _ => Some(1.0),
        };
        let weights = Split { own: weight(changed.own, rerun.own)?, rest: weight(changed.rest, rerun.rest)? };
        (changed.own + changed.rest > 0.0).then_some(weights)
    }

    fn has_lone_side(&self, scope: Scope) -> bool {
        self.weights(scope).is_some_and(|Split { own, rest }| {
            is_lone_sample(own, self.items.own as usize) || is_lone_sample(rest, self.items.rest as usize)
        })
    }

    /// Returns the basis of the group's own side, and that of the rest.
    fn bases(&self, round: &Round) -> [Basis; 2] {
        [(self.changed.own, self.rerun.own), (self.changed.rest, self.rerun.rest)].map(|(changed, rerun)| Basis {
            method: Some(round.method),
            scope: Some(round.scope),
            changed: Some(changed as u64),
            rerun: Some(rerun as u64),
        })
    }
}
