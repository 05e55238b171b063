//! Warns of gaps in the evidence that a pruning rests on.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use kengine_base::{Reporter, counted};
use kengine_corpus::Corpus;
use kengine_store::plan::{Choice, Mode, Ranking};

use super::choice::Evidence;
use crate::Cell;
use crate::ablation::spell;
use crate::statistics::median;
use crate::sweep::StoredSweep;

/// A warning names this many cells.
const NAMED: usize = 20;

/// With fewer tokens than this for the median expert, another sample of the same text ranks the experts otherwise.
const FEW_TOKENS: f64 = 1000.0;

/// Gives each warning at once, and keeps it for the summary and the report.
pub(super) struct Warnings<'a> {
    pub given: Vec<String>,
    reporter: &'a dyn Reporter,
}

impl<'a> Warnings<'a> {
    pub fn new(reporter: &'a dyn Reporter) -> Self {
        Self { given: Vec::new(), reporter }
    }

    fn give(&mut self, warning: String) {
        self.reporter.note(&format!("warning: {warning}"));
        self.given.push(warning);
    }

    /// Warns of a sweep that does not suit the ranking. This needs no result, so it comes before any work.
    pub fn of_sweep(&mut self, choice: &Choice, evidence: &Evidence) {
        let &Choice::Keep { by, .. } = choice else { return };
        let mode = evidence.values().find_map(|row| row.mode);
        if let Some(mode) = mode.filter(|&mode| by.is_causal() && mode != Mode::Mask) {
            self.give(format!("the sweep's mode is {mode}, but pruning acts as the mode mask does"));
        }
        let tokens = median(evidence.values().map(|row| row.proxies.routed as f64));
        if let Some(tokens) = tokens.filter(|&tokens| by != Ranking::Random && tokens < FEW_TOKENS) {
            self.give(format!(
                "the ranking rests on few tokens, {tokens:.0} for the median expert. Sweep enough text for \
                 {FEW_TOKENS} or more, of every kind that the pruned model must handle"
            ));
        }
    }

    /// Warns of held-out items that the sweep has seen.
    pub fn of_overlap(&mut self, held_out: &mut Corpus, sweep: &StoredSweep) -> Result<()> {
        let hasher = RandomState::new();
        let swept: HashSet<u64> =
            sweep.sequences()?.map(|sequence| Ok(hasher.hash_one(sequence?.tokens))).collect::<Result<_>>()?;
        let mut seen = 0;
        for item in held_out.items()? {
            seen += usize::from(swept.contains(&hasher.hash_one(&item?.true_sequence().tokens)));
        }
        if seen > 0 {
            let seen = counted(seen, "held-out item");
            self.give(format!("the sweep's corpus has {seen} too, which flatters the result"));
        }
        Ok(())
    }

    pub fn of_super_experts(&mut self, super_experts: &[Cell], removed: &[Cell]) {
        let gone: Vec<Cell> = super_experts.iter().copied().filter(|cell| removed.contains(cell)).collect();
        if !gone.is_empty() {
            let (count, named) = (counted(gone.len(), "super expert"), spell(&gone, NAMED));
            self.give(format!("the removed experts include {count} ({named}), without which a model may collapse"));
        }
    }

    /// Warns of the cells that no token chose, or whose effect a causal ranking lacked. Returns those that were removed.
    pub fn of_unobserved(&mut self, choice: &Choice, removed: &[Cell], evidence: &Evidence) -> Vec<Cell> {
        let is_causal = matches!(choice, Choice::Keep { by, .. } if by.is_causal());
        let unobserved = evidence.values().filter(|row| row.proxies.routed == 0 || (is_causal && row.unobserved));
        let unobserved = unobserved.map(|row| (Cell { replacement: None, ..row.cell }, row.proxies.routed > 0));
        let (gone, kept): (Vec<_>, Vec<_>) = unobserved.partition(|(cell, _)| removed.binary_search(cell).is_ok());
        for (fate, cells) in [("removed", &gone), ("kept", &kept)] {
            for (is_used, reason) in
                [(false, "no token chose them"), (true, "only prompts chose them, which token scope cannot measure")]
            {
                let cells: Vec<Cell> = cells.iter().filter(|cell| cell.1 == is_used).map(|cell| cell.0).collect();
                if !cells.is_empty() {
                    let (count, named) = (cells.len(), spell(&cells, NAMED));
                    self.give(format!(
                        "{count} of the {fate} experts are unobserved, so their effect is unknown: {reason} ({named})"
                    ));
                }
            }
        }
        gone.into_iter().map(|(cell, _)| cell).collect()
    }
}
