//! The parts of a sweep's corpus that have a map each: all items, and those with each value of a label.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use kengine_store::names::CORPUS_FILE;
use kengine_store::{Sequence, StoredRun, StoredTable, label_text};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::inputs;

#[derive(Default, Serialize)]
pub(super) struct Part {
    /// The whole corpus has no label.
    label: Option<String>,
    /// The items that lack the label have no value.
    value: Option<String>,
    /// Whether the run folder says which items belong to the part.
    has_known_items: bool,
    /// The size is `None` if the items are not known, or if a shard swept only some of them.
    size: Option<Size>,
}

#[derive(Default, Serialize, Deserialize)]
struct Size {
    items: usize,
    /// The number of scored tokens.
    tokens: usize,
}

impl Part {
    fn named_in(row: &Json) -> Self {
        let text = |field: &Json| (!field.is_null()).then(|| label_text(field));
        Self { label: text(&row["label"]).or(Some(String::new())), value: text(&row["value"]), ..Self::default() }
    }

    pub fn is_named_in(&self, row: &Json) -> bool {
        let named = Self::named_in(row);
        self.label == named.label && self.has_value(named.value.as_deref())
    }

    /// A table in CSV has the same empty field for an empty value as for none, so those two count as equal.
    fn has_value(&self, value: Option<&str>) -> bool {
        self.value.as_deref().unwrap_or_default() == value.unwrap_or_default()
    }
}

pub(super) struct Parts {
    pub shown: Vec<Part>,
    pub omitted: usize,
    /// For each label whose items are known, the index of each item's part.
    by_item: Vec<Vec<usize>>,
}

impl Parts {
    /// Reads the parts of the table `cells_by_label`, which has a row for each of them and each of `cell_rows`. At most
    /// `room` of them are shown beside the whole corpus.
    pub fn read(run: &StoredRun, labelled: Option<&StoredTable>, cell_rows: usize, room: usize) -> Result<Self> {
        let swept: Size = run.record.summary_as()?;
        let (swept_items, whole) = (swept.items, Part { has_known_items: true, size: Some(swept), ..Part::default() });
        let (mut parts, mut by_item) = (vec![whole], Vec::new());
        if let Some(table) = labelled {
            let rows = table.count()? as usize;
            ensure!(rows > 0 && rows.is_multiple_of(cell_rows), "{} has rows missing", table.path.display());
            for row in table.rows()?.take(rows / cell_rows) {
                parts.push(Part::named_in(&row?.into()));
            }
            let sequences = inputs::json_lines::<Sequence>(&run.folder.join(CORPUS_FILE))?;
            let scored = |sequence: Sequence| sequence.tokens.len().saturating_sub(sequence.prompt_length);
            let tokens: Vec<usize> = sequences.map(|sequence| sequence.map(scored)).collect::<Result<_>>()?;
            let mut first = 1;
            for values in parts[1..].chunk_by_mut(|a, b| a.label == b.label) {
                if let Some(indices) = sort_items(run, values, tokens.len())? {
                    if swept_items == tokens.len() {
                        add_sizes(values, &indices, &tokens);
                    }
                    by_item.push(indices.into_iter().map(|index| first + index).collect());
                }
                first += values.len();
            }
        }
        let omitted = parts.len().saturating_sub(1 + room);
        parts.truncate(1 + room);
        Ok(Self { shown: parts, omitted, by_item })
    }

    /// Returns the indices of the shown parts that an item belongs to.
    pub fn of_item(&self, item: usize) -> impl Iterator<Item = usize> {
        let labelled = self.by_item.iter().filter_map(move |parts| parts.get(item).copied());
        [0].into_iter().chain(labelled).filter(|&part| part < self.shown.len())
    }
}

/// Returns the index of each item's value among the `values` of one label. A sweep lists the values in the order in
/// which its `items` have them. The result is `None` if the items that the run folder keeps do not fit that.
fn sort_items(run: &StoredRun, values: &mut [Part], items: usize) -> Result<Option<Vec<usize>>> {
    let (label, mut found, mut indices) = (values[0].label.clone().unwrap_or_default(), HashMap::new(), Vec::new());
    for item in inputs::items(&run.folder)? {
        let next = found.len();
        indices.push(*found.entry(item?.get(&label).map(label_text)).or_insert(next));
    }
    let fits = indices.len() == items
        && found.len() == values.len()
        && found.iter().all(|(value, &index)| values[index].has_value(value.as_deref()));
    if !fits {
        return Ok(None);
    }
    for (value, index) in found {
        (values[index].value, values[index].has_known_items) = (value, true);
    }
    Ok(Some(indices))
}

/// Each item has the index of its value in `indices`, and the number of its scored tokens in `tokens`.
fn add_sizes(values: &mut [Part], indices: &[usize], tokens: &[usize]) {
    for (&index, tokens) in indices.iter().zip(tokens) {
        let size = values[index].size.get_or_insert_default();
        (size.items, size.tokens) = (size.items + 1, size.tokens + tokens);
    }
}
