//! The tables `items` and `passes`, which give meaning to those columns in all other tables.

use anyhow::Result;
use kengine_host::ColumnKind::{Text, Uint32};
use kengine_host::Pass;
use serde_json::{Value as Json, json};

use crate::folder::RunFolder;
use crate::input::{Corpus, Item};
use crate::table::Table;

pub(crate) const ITEMS: &str = "items";
pub(crate) const PASSES: &str = "passes";
/// The most passes that are open at once. A probe may hold a file open for each.
pub(crate) const MAX_IN_FLIGHT: usize = 128;

pub(crate) fn write_items(folder: &RunFolder, corpus: &mut Corpus) -> Result<()> {
    let mut columns = vec![("item".to_owned(), Uint32), ("id".to_owned(), Text), ("prompt_length".to_owned(), Uint32)];
    let (own, labels) = (columns.len(), corpus.labels.columns.clone());
    for (label, kind) in &labels {
        let mut name = label.clone();
        let is_label = |name: &String| name != label && labels.iter().any(|(other, _)| other == name);
        while name.is_empty() || is_label(&name) || columns.iter().any(|(taken, _)| *taken == name) {
            name = format!("label_{name}");
        }
        columns.push((name, *kind));
    }
    let mut table = folder.table(ITEMS, &columns)?;
    for item in corpus.items()? {
        let item = item?;
        let prompt_length = item.true_sequence().prompt_length;
        let mut row = json!({"item": item.index, "id": item.id, "prompt_length": prompt_length});
        for ((column, _), (label, _)) in columns[own..].iter().zip(&labels) {
            row[column] = item.labels.get(label).cloned().unwrap_or_default();
        }
        table.push(&row)?;
    }
    table.close()
}

pub(crate) struct PassTable(Table);

impl PassTable {
    pub fn create(folder: &RunFolder) -> Result<Self> {
        let columns = [
            ("pass", Uint32),
            ("item", Uint32),
            ("kind", Text),
            ("choice", Uint32),
            ("prompt_length", Uint32),
            ("length", Uint32),
            ("options", Text),
        ];
        folder.table(PASSES, &columns).map(Self)
    }

    /// `pass` has ended, and walked the item's sequence of that index.
    pub fn push(&mut self, pass: &Pass, item: &Item, sequence: usize) -> Result<()> {
        self.0.push(&json!({
            "pass": pass.index,
            "item": pass.item,
            "kind": pass.kind.name(),
            "choice": item.answer.map(|_| sequence),
            "prompt_length": pass.prompt_length,
            "length": pass.tokens.len(),
            "options": (!item.options.is_empty()).then(|| Json::Object(item.options.clone())),
        }))
    }

    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}
