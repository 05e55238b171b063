use anyhow::{Context, Result, bail, ensure};
use kengine_engine::{Routing, Scores, Slot};
use wasmtime::component::Resource;

use super::NOT_LENT;
use crate::bindings::host::{Candidates, HostCandidates, HostRouting, Routing as Handle};
use crate::bindings::types::{Ranked, Row};
use crate::state::{Lent, State};

impl State {
    fn routing(&self) -> Result<&Routing> {
        let Lent::Routing(routing) = &self.lent else { bail!(NOT_LENT) };
        Ok(routing)
    }

    /// Calls `edit` with each row that `slots` slots fill, and that row's part of them.
    fn edit_routing(
        &mut self,
        first: u32,
        slots: usize,
        edit: impl Fn(&mut Routing, usize, std::ops::Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.check_writable()?;
        let top_k = self.routing()?.top_k();
        let rows = self.rows_filled(first, slots, top_k)?;
        let Lent::Routing(routing) = &mut self.lent else { bail!(NOT_LENT) };
        for (index, row) in rows.enumerate() {
            edit(routing, row, index * top_k..(index + 1) * top_k).with_context(|| self.rows[row])?;
        }
        Ok(())
    }

    fn edit_candidates(
        &mut self,
        rows: &[u32],
        experts: &[u32],
        edit: fn(&mut Scores, usize, u32) -> Result<()>,
    ) -> Result<()> {
        self.check_writable()?;
        // The time limit cannot interrupt the host, so repeats must not multiply its work.
        let distinct = |ids: &[u32]| ids.iter().copied().collect::<std::collections::BTreeSet<u32>>();
        let rows: Vec<usize> = distinct(rows).into_iter().map(|row| self.row_index(row)).collect::<Result<_>>()?;
        let Lent::Scores(scores) = &mut self.lent else { bail!(NOT_LENT) };
        for expert in distinct(experts) {
            for &row in &rows {
                edit(scores, row, expert).with_context(|| self.rows[row])?;
            }
        }
        Ok(())
    }
}

fn ranked(slots: Vec<Slot>) -> Vec<Ranked> {
    slots.into_iter().map(|Slot { expert, weight }| Ranked { index: expert, value: weight }).collect()
}

impl HostCandidates for State {
    fn chosen(&mut self, _: Resource<Candidates>, row: u32) -> Result<Vec<u32>> {
        let Lent::Scores(scores) = &self.lent else { bail!(NOT_LENT) };
        Ok(scores.chosen(self.row_index(row)?).collect())
    }

    fn exclude(&mut self, _: Resource<Candidates>, rows: Vec<u32>, experts: Vec<u32>) -> Result<()> {
        self.edit_candidates(&rows, &experts, Scores::exclude)
    }

    fn force(&mut self, _: Resource<Candidates>, rows: Vec<u32>, experts: Vec<u32>) -> Result<()> {
        self.edit_candidates(&rows, &experts, Scores::force)
    }

    fn drop(&mut self, _: Resource<Candidates>) -> Result<()> {
        Ok(())
    }
}

impl HostRouting for State {
    fn row_count(&mut self, _: Resource<Handle>) -> Result<u32> {
        Ok(self.rows.len() as u32)
    }

    fn top_k(&mut self, _: Resource<Handle>) -> Result<u32> {
        Ok(self.routing()?.top_k() as u32)
    }

    fn rows(&mut self, _: Resource<Handle>) -> Result<Vec<Row>> {
        Ok(self.lent_rows())
    }

    fn experts(&mut self, _: Resource<Handle>) -> Result<Vec<Option<u32>>> {
        Ok(self.routing()?.slots().iter().map(|slot| slot.map(|slot| slot.expert)).collect())
    }

    fn weights(&mut self, _: Resource<Handle>) -> Result<Vec<f32>> {
        Ok(self.routing()?.slots().iter().map(|slot| slot.map_or(0.0, |slot| slot.weight)).collect())
    }

    fn logits(&mut self, _: Resource<Handle>) -> Result<Vec<f32>> {
        Ok(self.routing()?.scores().logits.values().to_vec())
    }

    fn scores(&mut self, _: Resource<Handle>) -> Result<Vec<f32>> {
        let scores = self.routing()?.scores();
        Ok((0..self.rows.len()).flat_map(|row| scores.selection_scores(row)).collect())
    }

    fn write(&mut self, _: Resource<Handle>, first: u32, experts: Vec<Option<u32>>, weights: Vec<f32>) -> Result<()> {
        ensure!(experts.len() == weights.len(), "it wrote {} experts but {} weights", experts.len(), weights.len());
        let slots: Vec<_> =
            experts.iter().zip(weights).map(|(expert, weight)| expert.map(|expert| Slot { expert, weight })).collect();
        self.edit_routing(first, slots.len(), |routing, row, part| routing.write(row, &slots[part]))
    }

    fn select(&mut self, _: Resource<Handle>, first: u32, experts: Vec<Option<u32>>) -> Result<()> {
        self.edit_routing(first, experts.len(), |routing, row, part| routing.select(row, &experts[part]))
    }

    fn without(&mut self, _: Resource<Handle>, row: u32, expert: u32) -> Result<Vec<Ranked>> {
        self.routing()?.without(row as usize, expert).map(ranked)
    }

    fn weigh(&mut self, _: Resource<Handle>, row: u32, experts: Vec<u32>) -> Result<Vec<Ranked>> {
        self.routing()?.weighed(row as usize, &experts).map(ranked)
    }

    fn stand_by(&mut self, _: Resource<Handle>, row: u32, experts: Vec<u32>) -> Result<()> {
        let Lent::Routing(routing) = &mut self.lent else { bail!(NOT_LENT) };
        experts.into_iter().try_for_each(|expert| routing.stand_by(row as usize, expert))
    }

    fn drop(&mut self, _: Resource<Handle>) -> Result<()> {
        Ok(())
    }
}
