//! What is noticed while items are read, and told once at the end.

use std::collections::BTreeSet;

use kengine_store::Correction;

#[derive(Default)]
pub(crate) struct Remarks {
    pub notes: BTreeSet<String>,
    pub corrections: BTreeSet<Correction>,
    /// The first two words that a prompt and its ending glue together.
    pub glued: Option<String>,
}

impl Remarks {
    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.insert(note.into());
    }

    pub fn correct_if(&mut self, applies: bool, correction: Correction) {
        self.corrections.extend(applies.then_some(correction));
    }
}
