//! Finds the tokens that an ablation changes, without running the model.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use kengine_engine::{Row, Slot};
use kengine_host::ProbeSet;
use kengine_store::plan::Mode;

use super::targets::Target;
use crate::Cell;
use crate::measure::Baseline;

/// The tokens that an ablation of each expert can change, so that a cell costs the same for any number of experts.
pub(super) struct Reach {
    /// By layer and expert, the tokens that chose it, and under a mask those whose routing depends on it otherwise.
    tokens: HashMap<(usize, usize), Vec<usize>>,
    /// The layers in which any ablation changes every token.
    coupled: BTreeSet<usize>,
}

impl Reach {
    pub fn new(baseline: &Baseline, layers: &BTreeSet<usize>, mode: Mode) -> Result<Self> {
        let mut reach = Self { tokens: HashMap::new(), coupled: BTreeSet::new() };
        for (&layer, token) in
            layers.iter().flat_map(|layer| (0..baseline.tokens.len()).map(move |token| (layer, token)))
        {
            let routing = &baseline.routings(layer)?[token / baseline.batch];
            let bystanders =
                if mode == Mode::Mask { routing.bystanders(token % baseline.batch) } else { Some(Vec::new()) };
            reach.coupled.extend(bystanders.is_none().then_some(layer));
            for expert in
                baseline.chosen(layer, token)?.chain(bystanders.into_iter().flatten().map(|expert| expert as usize))
            {
                reach.tokens.entry((layer, expert)).or_default().push(token);
            }
        }
        Ok(reach)
    }

    /// Returns the tokens in reach of these cells of one layer, in order. The baseline has `count` tokens.
    fn of(&self, cells: &[Cell], count: usize) -> Vec<usize> {
        if self.coupled.contains(&cells[0].layer) {
            return Vec::from_iter(0..count);
        }
        let lists = cells.iter().filter_map(|cell| self.tokens.get(&(cell.layer, cell.expert)));
        Vec::from_iter(BTreeSet::from_iter(lists.flatten().copied()))
    }
}

/// Returns, for each token, the lowest layer in which `target` alters what the untouched model did.
///
/// The probe routes the untouched scores of the tokens within reach again, and the outcomes are compared, since an
/// expert that was not chosen can still affect the routing weights. `pass` must be open in `ablator`.
pub(super) fn changes(
    baseline: &Baseline,
    reach: &Reach,
    target: &Target,
    mode: Mode,
    pass: u32,
    ablator: &mut ProbeSet,
) -> Result<Vec<Option<usize>>> {
    let (mut changes, size) = (vec![None; baseline.tokens.len()], baseline.batch);
    for cells in target.by_layer() {
        let layer = cells[0].layer;
        let routings = baseline.routings(layer)?;
        // Zeroing leaves the routing as it is, so it changes exactly the tokens that chose the expert.
        let is_zeroed =
            |slot: &Slot| mode == Mode::Zero && cells.iter().any(|&Cell { expert, .. }| expert == slot.expert as usize);
        for tokens in reach.of(cells, changes.len()).chunk_by(|a, b| a / size == b / size) {
            let (before, places) =
                (&routings[tokens[0] / size], Vec::from_iter(tokens.iter().map(|token| token % size)));
            let rows = Vec::from_iter(tokens.iter().map(|&token| Row { pass, ..baseline.tokens[token].row }));
            let (after, top_k) = (before.scores().of_rows(&places).route_with(ablator, layer, &rows)?, before.top_k());
            for (&token, after) in tokens.iter().zip(after.slots().chunks_exact(top_k)) {
                let before = &before.slots()[token % size * top_k..][..top_k];
                if before != after || before.iter().flatten().any(is_zeroed) {
                    changes[token].get_or_insert(layer);
                }
            }
        }
    }
    Ok(changes)
}
