//! Patches one item: it runs the prompt and the donor once, and then only the rows that each patch can reach.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::{Context, Result};
use kengine_base::Reporter;
use kengine_corpus::Item;
use kengine_host::{Discard, Pass, Probe, ProbeSet};
use kengine_store::Sequence;
use serde_json::{Value as Json, json};

use super::places::{Place, Places};
use super::tables::{Baselines, PatchRow};
use crate::LoadedModel;
use crate::measure::{Baseline, Needs, Recomputation, SiteFilter, Untouched};
use crate::tap::Tap;

/// Progress counts this many steps for each item.
pub(super) const STEPS: u64 = 1000;
/// The prompt and the donor are passes 0 and 1, and the patches follow.
const FIRST_PATCH: u32 = 2;

struct Patch {
    place: Place,
    expert: Option<usize>,
    /// Each position with the donor's, ascending.
    pairs: Vec<[usize; 2]>,
}

pub(super) struct Patcher<'a> {
    pub model: &'a LoadedModel,
    pub probe: &'a Probe,
    pub places: &'a Places,
    pub together: bool,
    pub untouched: Untouched,
    pub reporter: &'a dyn Reporter,
}

impl Patcher<'_> {
    pub fn run(&mut self, item: &Item) -> Result<(Baselines, Vec<PatchRow>)> {
        let (model, pairs) = (self.model, self.places.pairs(item)?);
        let changes = Tap::new("changes", ["pass", "changed_rows"], BTreeSet::new(), |changed, [pass, rows]| {
            changed.extend((rows > 0.0).then_some(pass as u32));
        });
        let mut hooks = ProbeSet::start([self.probe], &model.view, |_| changes.around(Box::new(Discard)))?;
        let kept = [("keep", pairs.iter().map(|[_, source]| *source).collect())];
        let passes = [self.pass(item, 0, 0, [])?, self.pass(item, 1, 1, kept)?];
        let baseline = Baseline::run(model, &passes, &self.needs(), &mut hooks, Some(&mut self.untouched))?;

        let [target, contrast] = [0, 1].map(|side| item.sequences[side].tokens[item.sequences[side].prompt_length]);
        let metric = |logits: &[f32]| f64::from(logits[target as usize]) - f64::from(logits[contrast as usize]);
        let of_side = |side| self.untouched.logits(side, model.info().vocab_size).map(|logits| metric(&logits));
        let baselines = Baselines { item: item.index, target, contrast, prompt: of_side(0)?, donor: of_side(1)? };

        let patches = self.patches(&baseline, &pairs)?;
        let metrics = self.measure(item, &baseline, &patches, &mut hooks, &metric)?;
        hooks.finish()?;
        let changed = changes.state();
        let row = |(pass, Patch { place, expert, pairs }): (u32, Patch)| {
            // A patch that cannot reach the last token leaves its logits as they were.
            let metric = metrics.get(&pass).copied().unwrap_or(baselines.prompt);
            PatchRow {
                item: item.index,
                layer: place.layer(),
                stage: place.site_name(),
                expert,
                position: (!self.together).then_some(pairs[0][0]),
                metric,
                recovered: baselines.recovered(metric),
                changed: changed.contains(&pass),
            }
        };
        Ok((baselines, (FIRST_PATCH..).zip(patches).map(row).collect()))
    }

    fn pass<const N: usize>(&self, item: &Item, index: u32, side: usize, options: [(&str, Json); N]) -> Result<Pass> {
        let given = options.iter().filter(|(_, value)| !value.is_null());
        let options = given.map(|(key, value)| self.probe.pass_option(key, value)).collect::<Result<_>>()?;
        Ok(Pass { item: item.index, ..item.sequences[side].clone().into_pass(index, options) })
    }

    fn needs(&self) -> Needs {
        let (info, mut needs) = (self.model.info(), Needs::default());
        for &place in &self.places.all {
            needs.states.extend([place.entry(info)].into_iter().chain(place.spreads_from(info)));
            needs.routings.extend(place.layer().filter(|&layer| place == Place::Experts(layer)));
        }
        needs
    }

    fn patches(&self, baseline: &Baseline, pairs: &[[usize; 2]]) -> Result<Vec<Patch>> {
        let (mut patches, donor_start) = (Vec::new(), baseline.members[1].tokens.start);
        for &place in &self.places.all {
            for pairs in pairs.chunks(if self.together { pairs.len() } else { 1 }) {
                let mut experts = BTreeSet::new();
                match (place, &self.places.experts) {
                    (Place::Stage(..), _) => experts.extend([None]),
                    (_, Some(named)) => experts.extend(named.iter().copied().map(Some)),
                    (Place::Experts(layer), None) => {
                        for token in pairs.iter().flat_map(|&[own, source]| [own, donor_start + source]) {
                            experts.extend(baseline.chosen(layer, token)?.map(Some));
                        }
                    }
                }
                patches.extend(experts.into_iter().map(|expert| Patch { place, expert, pairs: pairs.into() }));
            }
        }
        Ok(patches)
    }

    /// Returns the metric of each patch that reaches the prompt's last token, by its pass.
    fn measure(
        &self,
        item: &Item,
        baseline: &Baseline,
        patches: &[Patch],
        hooks: &mut ProbeSet,
        metric: &(impl Fn(&[f32]) -> f64 + Sync),
    ) -> Result<BTreeMap<u32, f64>> {
        let (mut recomputation, mut metrics) = (Recomputation::new(self.model, baseline), BTreeMap::new());
        let mut open = VecDeque::<(Pass, Place)>::new();
        for (done, patch) in patches.iter().enumerate() {
            let Patch { place, expert, pairs } = patch;
            // Where the prompt and the donor have had the same tokens so far, their values have the same bits.
            let [own, theirs] = [0, 1].map(|side| &item.sequences[side]);
            if !pairs.iter().all(|&[position, source]| own.tokens[..=position] == theirs.tokens[..=source]) {
                let side = |side: usize| pairs.iter().map(|pair| pair[side]).collect();
                let options = [
                    ("site", json!(place.site_name())),
                    ("layer", json!(place.layer())),
                    ("expert", json!(expert)),
                    ("positions", side(0)),
                    ("donor-positions", side(1)),
                ];
                let pass = self.pass(item, FIRST_PATCH + done as u32, 0, options)?;
                hooks.begin_pass(&pass)?;
                self.queue(&mut recomputation, pass.index, patch, own);
                open.push_back((pass, *place));
            }
            while let Some(tasks) = recomputation.next_batch(done + 1 == patches.len()) {
                let mut scored = tasks.iter().filter(|task| baseline.tokens[task.token].scored.is_some());
                let admits = |site| open.iter().any(|(_, place)| place.has(site));
                recomputation.run(&tasks, &mut SiteFilter { probes: hooks, admits }, &mut |_, logits| {
                    let logits = logits.to_host()?;
                    metrics.extend(logits.rows().zip(&mut scored).map(|(row, task)| (task.pass, metric(row))));
                    Ok(())
                })?;
                let last = tasks.last().context("the batch is empty")?.pass;
                while let Some((pass, _)) = open.pop_front_if(|(pass, _)| pass.index < last) {
                    hooks.end_pass(&pass)?;
                }
                let share = u64::from(last - FIRST_PATCH) * STEPS / patches.len() as u64;
                self.reporter.task_reaches(u64::from(item.index) * STEPS + share);
            }
        }
        open.iter().try_for_each(|(pass, _)| hooks.end_pass(pass)).map(|()| metrics)
    }

    /// The prompt's tokens come first in the baseline, so a position is also a token's index there.
    fn queue(
        &self,
        recomputation: &mut Recomputation,
        pass: u32,
        Patch { place, pairs, .. }: &Patch,
        prompt: &Sequence,
    ) {
        let entry = place.entry(self.model.info());
        let Some(layer) = place.spreads_from(self.model.info()) else {
            return pairs.iter().for_each(|&[position, _]| recomputation.add_branch(pass, position, entry));
        };
        let changed_in = |token| pairs.binary_search_by_key(&token, |pair| pair[0]).ok().map(|_| entry);
        recomputation.add_fork(pass, pairs[0][0]..prompt.prompt_length, layer, changed_in);
    }
}
