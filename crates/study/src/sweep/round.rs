//! One walk over the corpus with a list of targets: what it must keep, and what it will cost.

use std::ops::Range;

use anyhow::Result;
use kengine_corpus::{Corpus, Item};
use kengine_host::Pass;
use kengine_store::Sequence;
use kengine_store::plan::{Design, Method, Scope};

use super::cost::Costs;
use super::sums::{Effects, Ledgers};
use super::targets::Target;
use crate::LoadedModel;
use crate::measure::Needs;

/// A batch has room for about this many groups' rows, so that it mixes several targets.
pub(super) const GROUPS_IN_BATCH: usize = 4;

/// The numbers of fed and scored tokens in one item, or in several.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub fed: usize,
    pub scored: usize,
}

impl Size {
    pub fn of(Sequence { tokens, prompt_length }: &Sequence) -> Self {
        Self { fed: tokens.len() - 1, scored: tokens.len() - prompt_length }
    }

    pub fn of_each(corpus: &mut Corpus) -> Result<Vec<Self>> {
        corpus.items()?.map(|item| Ok(Self::of(item?.true_sequence()))).collect()
    }

    pub fn total(sizes: &[Self]) -> Self {
        sizes
            .iter()
            .fold(Self::default(), |sum, size| Self { fed: sum.fed + size.fed, scored: sum.scored + size.scored })
    }
}

pub(super) struct Round<'a> {
    pub title: &'static str,
    pub targets: &'a [Target],
    pub method: Method,
    pub scope: Scope,
    pub samples: Option<usize>,
    pub effects: &'a Effects,
}

impl<'a> Round<'a> {
    pub fn main(targets: &'a [Target], design: &Design, ledgers: &'a Ledgers) -> Self {
        let targets = if design.proxies_only { &[] } else { targets };
        let Design { method, scope, samples, .. } = *design;
        Self { title: "Sweeping", targets, method, scope, samples, effects: &ledgers.effects }
    }

    pub fn confirming(targets: &'a [Target], ledgers: &'a Ledgers) -> Self {
        Self {
            title: "Confirming",
            targets,
            method: Method::Exact,
            scope: Scope::Sequence,
            samples: None,
            effects: &ledgers.confirmations,
        }
    }

    pub fn needs(&self, targets: impl Iterator<Item = usize>, layers: usize) -> Needs {
        let mut needs = Needs::default();
        for cell in targets.flat_map(|target| &self.targets[target].0) {
            needs.routings.insert(cell.layer);
            needs.states.insert(cell.layer);
            needs.states.extend(Some(cell.layer + 1).filter(|&next| self.scope == Scope::Sequence && next < layers));
        }
        needs
    }

    /// Splits the items into consecutive groups, each small enough for its baseline to fit in memory. The grouping
    /// changes no result.
    pub fn groups(&self, sizes: &[Size], items: Range<usize>, model: &LoadedModel) -> Vec<Range<usize>> {
        let info = model.info();
        let Needs { states, routings } = self.needs(0..self.targets.len(), info.layers);
        let row_bytes = (states.len() * info.hidden_size + 2 * routings.len() * info.experts) * size_of::<f32>();
        let most_rows = model.plan.batch_tokens / GROUPS_IN_BATCH;
        let (mut groups, mut rows, mut bytes) = (Vec::<Range<usize>>::new(), 0, 0);
        for item in items {
            let fed = sizes[item].fed;
            let own_bytes = model.engine().cache_bytes(fed) + model.engine().history_bytes(fed) + fed * row_bytes;
            (rows, bytes) = (rows + fed, bytes + own_bytes);
            let fits = rows <= most_rows && bytes <= model.cache_budget();
            match groups.last_mut() {
                Some(group) if fits => group.end += 1,
                _ => {
                    groups.push(item..item + 1);
                    (rows, bytes) = (fed, own_bytes);
                }
            }
        }
        groups
    }

    pub fn costs(&self, costs: &Costs) -> Vec<f64> {
        self.targets.iter().map(|target| costs.of_target(target, self.scope, self.samples)).collect()
    }
}

/// Takes the passes of a group's items from `items`, which stands at the first of them.
pub(super) fn take_passes(items: &mut impl Iterator<Item = Result<Item>>, group: &Range<usize>) -> Result<Vec<Pass>> {
    items.take(group.len()).map(|item| item.map(Item::into_true_pass)).collect()
}
