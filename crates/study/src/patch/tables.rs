//! The tables `patches`, `baselines` and `alignment`.

use kengine_store::Schema;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct PatchRow {
    pub item: u32,
    pub layer: Option<usize>,
    pub stage: &'static str,
    pub expert: Option<usize>,
    /// It is `None` if all positions were patched together.
    pub position: Option<usize>,
    pub metric: f64,
    pub recovered: Option<f64>,
    /// Whether any of the donor's values differed from those that they replaced.
    pub changed: bool,
}

impl PatchRow {
    pub(super) fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("item", |row| row.item)
            .column("layer", |row| row.layer)
            .column("stage", |row| row.stage)
            .column("expert", |row| row.expert)
            .column("position", |row| row.position)
            .column("metric", |row| row.metric)
            .column("recovered", |row| row.recovered)
            .column("changed", |row| row.changed)
    }
}

/// An item's two tokens, and the metric after its prompt and after its donor.
#[derive(Clone, Copy)]
pub(super) struct Baselines {
    pub item: u32,
    pub target: u32,
    pub contrast: u32,
    pub prompt: f64,
    pub donor: f64,
}

impl Baselines {
    /// The share of the way from the prompt's metric to the donor's, unless those are equal.
    pub fn recovered(self, metric: f64) -> Option<f64> {
        // Adding zero turns a negative zero into the usual one.
        (self.donor != self.prompt).then(|| (metric - self.prompt) / (self.donor - self.prompt) + 0.0)
    }

    pub fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("item", |row| row.item)
            .column("target", |row| row.target)
            .column("contrast", |row| row.contrast)
            .column("prompt_metric", |row| row.prompt)
            .column("donor_metric", |row| row.donor)
    }
}

pub(super) struct Aligned {
    pub item: u32,
    pub position: usize,
    pub token: u32,
    pub donor_position: usize,
    pub donor_token: u32,
}

impl Aligned {
    pub fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("item", |row| row.item)
            .column("position", |row| row.position)
            .column("token", |row| row.token)
            .column("donor_position", |row| row.donor_position)
            .column("donor_token", |row| row.donor_token)
    }
}
