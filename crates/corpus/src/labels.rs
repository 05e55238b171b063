//! The columns that the items' labels take in the table `items`.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use kengine_host::ColumnKind;
use serde_json::{Map, Value as Json};

const MAX_LABELS: usize = 1000;

/// Each label's name, in order of appearance, and the narrowest kind that holds all its values.
#[derive(Clone, Debug, Default)]
pub struct LabelColumns {
    pub columns: Vec<(String, ColumnKind)>,
    places: HashMap<String, usize>,
}

impl LabelColumns {
    pub fn add(&mut self, labels: &Map<String, Json>) -> Result<()> {
        use ColumnKind::{Boolean, Float64, Int64, Text};
        for (name, value) in labels {
            let kind = match value {
                Json::Bool(_) => Boolean,
                _ if value.is_i64() => Int64,
                _ if value.is_f64() => Float64,
                _ => Text,
            };
            let Some(&place) = self.places.get(name) else {
                ensure!(self.columns.len() < MAX_LABELS, "the items have more than {MAX_LABELS} different labels");
                self.places.insert(name.clone(), self.columns.len());
                self.columns.push((name.clone(), kind));
                continue;
            };
            let known = &mut self.columns[place].1;
            *known = match (*known, kind) {
                (same, other) if same == other => same,
                (Int64 | Float64, Int64 | Float64) => Float64,
                _ => Text,
            };
        }
        Ok(())
    }
}
