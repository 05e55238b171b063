//! The untouched model's run over a few items, with all that an intervention on them can reuse.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context as _, Result};
use kengine_engine::{
    Access, Batch, BatchRow, Cache, Context, DeviceMatrix, Hooks, Matrix, Routing, Row, SavedState, Site,
};
use kengine_host::{Pass, ProbeSet};

use super::Untouched;
use crate::LoadedModel;

/// The parts of the baseline run that must be kept for the interventions.
#[derive(Default)]
pub(crate) struct Needs {
    /// The layers before which to save the state.
    pub states: BTreeSet<usize>,
    /// The layers whose routing to keep.
    pub routings: BTreeSet<usize>,
}

/// A token that the baseline feeds to the model.
pub(crate) struct Token {
    pub row: Row,
    /// The token's item, as an index into [`Baseline::members`].
    pub member: usize,
    /// The token's row among the untouched logits, if it predicts a scored token.
    pub scored: Option<usize>,
}

/// One item of the baseline, with its KV cache.
pub(crate) struct ItemRun {
    pub cache: Cache,
    /// The item's range of [`Baseline::tokens`].
    pub tokens: Range<usize>,
}

pub(crate) struct Baseline {
    pub tokens: Vec<Token>,
    pub members: Vec<ItemRun>,
    /// The tokens ran in batches of this size.
    pub batch: usize,
    /// The saved states by layer, with one for each batch. `routings` is laid out in the same way.
    states: BTreeMap<usize, Vec<SavedState>>,
    routings: BTreeMap<usize, Vec<Routing>>,
}

impl Baseline {
    /// Runs the untouched model over `passes`. The probes in `readers` must not write. Logits are computed only if
    /// there is an `untouched` to keep them.
    pub fn run(
        model: &LoadedModel,
        passes: &[Pass],
        needs: &Needs,
        readers: &mut ProbeSet,
        mut untouched: Option<&mut Untouched>,
    ) -> Result<Self> {
        let (engine, batch) = (model.engine(), model.plan.batch_tokens);
        let (mut tokens, mut members, mut golds) = (Vec::new(), Vec::new(), Vec::new());
        for (member, pass) in passes.iter().enumerate() {
            readers.begin_pass(pass)?;
            let start = tokens.len();
            for (position, &[token, gold]) in pass.tokens.array_windows().enumerate() {
                let row = Row { pass: pass.index, item: pass.item, position: position as u32, token };
                let scored = (position + 1 >= pass.prompt_length).then_some(golds.len());
                golds.extend(scored.map(|_| gold));
                tokens.push(Token { row, member, scored });
            }
            members.push(ItemRun { cache: engine.open_cache_with_history(), tokens: start..tokens.len() });
        }

        untouched.iter_mut().for_each(|untouched| untouched.clear());
        let wants_logits = untouched.is_some();
        let row = |token: &Token| BatchRow {
            row: token.row,
            context: Context::Extend(members[token.member].cache.id()),
            wants_logits: wants_logits && token.scored.is_some(),
        };
        let mut keep = |_: &[usize], logits: &DeviceMatrix| {
            let Some(untouched) = &mut untouched else { return Ok(()) };
            untouched.push(logits, &golds[untouched.predictions().len()..][..logits.row_count()])
        };
        let mut keeper =
            RoutingKeeper { readers, routings: needs.routings.iter().map(|&layer| (layer, Vec::new())).collect() };
        let mut states = BTreeMap::<usize, Vec<SavedState>>::new();
        for pause_before in needs.states.iter().copied().map(Some).chain([None]) {
            let mut reached = Vec::new();
            for (index, tokens) in tokens.chunks(batch).enumerate() {
                let resume = states.last_key_value().map(|(_, states)| states[index].clone());
                let batch = Batch { resume, pause_before, ..model.batch(tokens.iter().map(row).collect()) };
                reached.extend(engine.forward(batch, &mut keeper, &mut keep)?);
            }
            states.extend(pause_before.map(|layer| (layer, reached)));
        }
        passes.iter().try_for_each(|pass| keeper.readers.end_pass(pass))?;
        Ok(Self { tokens, members, batch, states, routings: keeper.routings })
    }

    /// Returns the state that was saved before `layer` for the token's batch, and the token's row in that state.
    pub fn state(&self, layer: usize, token: usize) -> Result<(&SavedState, usize)> {
        let states = self.states.get(&layer).with_context(|| format!("no state was saved before layer {layer}"))?;
        Ok((&states[token / self.batch], token % self.batch))
    }

    /// Returns the routing that was kept of `layer`, batch after batch.
    pub fn routings(&self, layer: usize) -> Result<&[Routing]> {
        Ok(self.routings.get(&layer).with_context(|| format!("no routing was kept of layer {layer}"))?)
    }

    /// Returns the experts that a token chose in `layer`.
    pub fn chosen(&self, layer: usize, token: usize) -> Result<impl Iterator<Item = usize>> {
        let routing = &self.routings(layer)?[token / self.batch];
        let slots = &routing.slots()[token % self.batch * routing.top_k()..][..routing.top_k()];
        Ok(slots.iter().flatten().map(|slot| slot.expert as usize))
    }
}

struct RoutingKeeper<'a> {
    readers: &'a mut ProbeSet,
    routings: BTreeMap<usize, Vec<Routing>>,
}

impl Hooks for RoutingKeeper<'_> {
    fn access(&self, site: Site) -> Option<Access> {
        self.readers.access(site)
    }

    fn matrix(&mut self, site: Site, rows: &[Row], values: &mut Matrix) -> Result<()> {
        self.readers.matrix(site, rows, values)
    }

    fn routing(&mut self, layer: usize, rows: &[Row], routing: &mut Routing) -> Result<()> {
        self.routings.get_mut(&layer).into_iter().for_each(|kept| kept.push(routing.clone()));
        self.readers.routing(layer, rows, routing)
    }
}
