//! What a routing would be under a change: other experts, one expert fewer, or slightly other logits.

use anyhow::{Result, ensure};

use super::{ExpertGroup, Routing, Slot, Standing, count};
use crate::ranking::top;

impl Routing {
    fn row_slots(&self, row: usize) -> Result<&[Option<Slot>]> {
        let (top_k, rows) = (self.top_k(), self.scores.logits.row_count());
        ensure!(row < rows, "row {row} does not exist: there are {rows}");
        Ok(&self.slots[row * top_k..][..top_k])
    }

    fn weighed_under(&self, row: usize, experts: impl Iterator<Item = u32>, standings: &[Standing]) -> Vec<Slot> {
        let mut slots: Vec<_> = experts.map(|expert| Some(Slot { expert, weight: 0.0 })).collect();
        self.scores.rule.weigh(self.scores.logits.row(row), standings, &mut slots);
        slots.into_iter().flatten().collect()
    }

    /// Returns the slots that the model's rule would make of `experts` in `row`.
    pub fn weighed(&self, row: usize, experts: &[u32]) -> Result<Vec<Slot>> {
        let top_k = self.row_slots(row)?.len();
        ensure!(experts.len() <= top_k, "a row has {top_k} slots, not {}", experts.len());
        experts.iter().try_for_each(|&expert| self.scores.rule.check_expert(expert).map(drop))?;
        Ok(self.weighed_under(row, experts.iter().copied(), self.scores.standings(row)))
    }

    /// Returns the slots that `row` would get if the checkpoint did not have `expert`.
    pub fn without(&self, row: usize, expert: u32) -> Result<Vec<Slot>> {
        let (top_k, mut standings) = (self.row_slots(row)?.len(), self.scores.standings(row).to_vec());
        // Choosing again would undo a probe's change of the slots, which would then pass for the effect of `expert`.
        let is_chosen = self.row_slots(row)?.iter().flatten().map(|slot| slot.expert).eq(self.scores.chosen(row));
        ensure!(
            is_chosen,
            "a probe changed the experts of row {row}, so they cannot be chosen again without expert {expert}"
        );
        standings[self.scores.rule.check_expert(expert)?] = Standing::Excluded;
        let left = standings.len() - count(&standings, Standing::Excluded);
        ensure!(left >= top_k, "excluding expert {expert} leaves {left} experts, but the model chooses {top_k}");
        let slots = self.weighed_under(row, self.scores.chosen_under(row, &standings), &standings);
        ensure!(slots.len() == top_k, "without expert {expert}, the best groups have fewer than {top_k} experts left");
        Ok(slots)
    }

    /// Lists the experts whose exclusion could change `row` although it did not choose them, or returns `None` if all
    /// could.
    pub fn bystanders(&self, row: usize) -> Option<Vec<u32>> {
        let rule = &self.scores.rule;
        if rule.shares_among_all() {
            return None;
        }
        let Some(groups) = rule.groups else { return Some(Vec::new()) };
        // Only the best experts of a kept group count towards that group's score.
        let (size, ranking) =
            (rule.experts / groups.count, rule.ranking(self.scores.logits.row(row), self.scores.standings(row)));
        let best = |(first, group): (u32, &[f32])| {
            top(group, groups.scored_by)
                .into_iter()
                .filter(|(score, _)| *score > f32::NEG_INFINITY)
                .map(move |(_, place)| first + place)
        };
        Some((0..).step_by(size).zip(ranking.chunks(size)).flat_map(best).collect())
    }

    /// Has the backward pass run `expert` on `row` too, so that the gradient of its routing weight is known.
    pub fn stand_by(&mut self, row: usize, expert: u32) -> Result<()> {
        self.scores.rule.check_expert(expert)?;
        if self.row_slots(row)?.iter().flatten().all(|slot| slot.expert != expert) {
            self.standby.insert((expert, row));
        }
        Ok(())
    }

    /// Groups the rows by the experts that stand by for them, each with a weight of 0.
    pub(crate) fn standby_groups(&self) -> Vec<ExpertGroup> {
        let group = |same: &[(u32, usize)]| ExpertGroup {
            expert: same[0].0 as usize,
            rows: same.iter().map(|&(_, row)| row).collect(),
            weights: vec![0.0; same.len()],
        };
        Vec::from_iter(self.standby.iter().copied()).chunk_by(|a, b| a.0 == b.0).map(group).collect()
    }

    /// Whether every weight is the one that the model's rule gives, so that it is a known function of the logits.
    pub(crate) fn follows_rule(&self) -> bool {
        self.slots.chunks_exact(self.top_k()).enumerate().all(|(row, slots)| {
            let experts = slots.iter().flatten().map(|slot| slot.expert);
            slots.iter().flatten().eq(&self.weighed_under(row, experts, self.scores.standings(row)))
        })
    }

    /// Turns the gradient of a row's routing weights into that of its logits. The choice of experts is held fixed.
    pub(crate) fn pull_back(&self, row: usize, gates: &[f32], to_logits: &mut [f32]) {
        let (rule, logits) = (&self.scores.rule, self.scores.logits.row(row));
        let slots = &self.slots[row * rule.top_k..][..rule.top_k];
        let term = |slot: &Slot| f64::from(gates[slot.expert as usize]) * f64::from(slot.weight);
        let total: f64 = slots.iter().flatten().map(term).sum();
        let mut sums = vec![0.0; rule.experts];
        for (slot, share) in slots.iter().flatten().zip(rule.shares(logits, self.scores.standings(row), slots)) {
            // A larger weight for one expert takes as much from the others if they are renormalised.
            let taken = if rule.renormalises { total * share } else { 0.0 };
            sums[slot.expert as usize] += (term(slot) - taken) * rule.log_slope(logits[slot.expert as usize]);
        }
        if rule.shares_among_all() {
            let shares = rule.shares_of_all(logits, self.scores.standings(row));
            sums.iter_mut().zip(shares).for_each(|(sum, share)| *sum -= total * share);
        }
        to_logits.iter_mut().zip(sums).for_each(|(gradient, sum)| *gradient = sum as f32);
    }
}
