//! The tables `items` and `passes`, to which the columns `item` and `pass` of all other tables refer.

use anyhow::Result;
use kengine_corpus::{Corpus, Item};
use kengine_host::{Pass, PassKind};
use kengine_store::names::{ITEMS, PASSES};
use kengine_store::{RunFolder, Schema, Table};
use serde_json::Value as Json;

pub(crate) fn write_items(folder: &RunFolder, corpus: &mut Corpus) -> Result<()> {
    let mut schema = Schema::<Item>::default()
        .column("item", |item| item.index)
        .column("id", |item| (!item.id.is_null()).then(|| item.id_text()))
        .column("prompt_length", |item| item.true_sequence().prompt_length);
    let labels = corpus.labels.columns.clone();
    for (label, kind) in &labels {
        let mut name = label.clone();
        let is_other_label = |name: &String| name != label && labels.iter().any(|(other, _)| other == name);
        while name.is_empty() || is_other_label(&name) || schema.has(&name) {
            name = format!("label_{name}");
        }
        let label = label.clone();
        schema = schema.label(&name, *kind, move |item| item.labels.get(&label));
    }
    let mut table = folder.table(ITEMS, schema)?;
    corpus.items()?.try_for_each(|item| table.push(&item?))?;
    table.close()
}

pub(crate) struct PassRow {
    pass: u32,
    item: u32,
    kind: PassKind,
    choice: Option<usize>,
    prompt_length: usize,
    length: usize,
    /// The item's own options for the probes, as JSON.
    options: Option<String>,
}

impl PassRow {
    /// Makes the row of a pass that has ended. `sequence` is the index of the item's sequence that the pass walked.
    pub fn new(pass: &Pass, item: &Item, sequence: usize) -> Self {
        Self {
            pass: pass.index,
            item: pass.item,
            kind: pass.kind,
            choice: item.answer.map(|_| sequence),
            prompt_length: pass.prompt_length,
            length: pass.tokens.len(),
            options: (!item.options.is_empty()).then(|| Json::Object(item.options.clone()).to_string()),
        }
    }

    pub fn table(folder: &RunFolder) -> Result<Table<Self>> {
        let schema = Schema::<Self>::default()
            .column("pass", |row| row.pass)
            .column("item", |row| row.item)
            .column("kind", |row| row.kind.name())
            .column("choice", |row| row.choice)
            .column("prompt_length", |row| row.prompt_length)
            .column("length", |row| row.length)
            .column("options", |row| row.options.clone());
        folder.table(PASSES, schema)
    }
}
