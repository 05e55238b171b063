//! The tables of a comparison.

use anyhow::Result;
use kengine_store::names::{FLIPS, LAYERS, PROMPTS, ROUTES, STAGES, WORDS_FILE};
use kengine_store::{Format, RunFolder, Schema, Table, label_text};

use super::{FlipRow, LayerRow, PromptRow, RoutePair, Tally};

/// A row of the table `stages`.
pub(super) struct StageRow {
    pub layer: Option<usize>,
    pub stage: &'static str,
    pub rows: u64,
    pub differing: u64,
    pub ulps: Option<f64>,
    pub error: Option<f64>,
    pub sum_drift: Option<f64>,
}

/// Returns the columns about flips that the tables `prompts` and `repairs` share.
pub(crate) fn tally_schema() -> Schema<Tally> {
    Schema::<Tally>::default()
        .column("flips", |row| row.flips)
        .column("near_ties", |row| row.near_ties)
        .column("hard", |row| row.hard)
        .column("worst_gap", |row| row.worst_gap)
        .column("kl", |row| row.kl)
}

fn prompt_schema() -> Schema<PromptRow> {
    Schema::<PromptRow>::default()
        .column("item", |row| row.item)
        .column("id", |row| row.id.as_ref().filter(|id| !id.is_null()).map(label_text))
        .column("compared", |row| row.tally.compared)
        .column("free_divergences", |row| row.tally.free_divergences)
        .include(tally_schema(), |row| &row.tally)
        .column("in_band", |row| row.in_band)
        .column("final_logits_gap", |row| row.final_logits_gap)
}

fn flip_schema() -> Schema<FlipRow> {
    Schema::<FlipRow>::default()
        .column("item", |row| row.flip.item)
        .column("position", |row| row.flip.position)
        .column("decode_position", |row| row.flip.decode_position as u64)
        .column("expected", |row| row.flip.expected)
        .column("chosen", |row| row.flip.chosen)
        .column("gap", |row| row.flip.gap)
        .column("above", |row| row.flip.above)
        .column("hard", |row| row.flip.hard)
        .column("head_margin", |row| row.flip.head_margin)
        .column("layers_rerouted", |row| row.routers.layers_rerouted)
        .column("least_cut_margin", |row| row.routers.least_cut_margin)
        .column("median_cut_margin", |row| row.routers.median_cut_margin)
        .column("narrow_cut_margins", |row| row.routers.narrow_cut_margins)
}

fn route_schema() -> Schema<RoutePair> {
    Schema::<RoutePair>::default()
        .column("item", |row| row.item)
        .column("position", |row| row.position)
        .column("decode_position", |row| row.decode_position)
        .column("layer", |row| row.layer)
        .column("overlap", |row| row.overlap)
        .column("agrees", |row| row.agrees)
        .column("reference_cut_margin", |row| row.reference_cut_margin)
        .column("candidate_cut_margin", |row| row.candidate_cut_margin)
}

fn stage_schema() -> Schema<StageRow> {
    Schema::<StageRow>::default()
        .column("layer", |row| row.layer)
        .column("stage", |row| row.stage)
        .column("rows", |row| row.rows)
        .column("differing", |row| row.differing)
        .column("ulps", |row| row.ulps)
        .column("error", |row| row.error)
        .column("sum_drift", |row| row.sum_drift)
}

fn layer_schema() -> Schema<LayerRow> {
    Schema::<LayerRow>::default()
        .column("layer", |row| row.layer)
        .column("stage", |row| row.stage)
        .column("differing", |row| row.differing)
        .column("ulps", |row| row.ulps)
        .column("error", |row| row.error)
        .column("sum_drift", |row| row.sum_drift)
        .column("overlap", |row| row.overlap)
        .column("full_agreement", |row| row.full_agreement)
}

/// Returns the names of the files that a comparison writes.
pub(crate) fn entries(format: Format) -> Vec<String> {
    [PROMPTS, FLIPS, ROUTES, STAGES, LAYERS]
        .map(|name| format.file_name(name))
        .into_iter()
        .chain([WORDS_FILE.into()])
        .collect()
}

pub(super) struct Tables {
    pub prompts: Table<PromptRow>,
    pub flips: Table<FlipRow>,
    pub routes: Table<RoutePair>,
    pub stages: Table<StageRow>,
    pub layers: Table<LayerRow>,
}

impl Tables {
    pub fn create(folder: &RunFolder) -> Result<Self> {
        Ok(Self {
            prompts: folder.table(PROMPTS, prompt_schema())?,
            flips: folder.table(FLIPS, flip_schema())?,
            routes: folder.table(ROUTES, route_schema())?,
            stages: folder.table(STAGES, stage_schema())?,
            layers: folder.table(LAYERS, layer_schema())?,
        })
    }

    pub fn close(self) -> Result<()> {
        self.prompts.close()?;
        self.flips.close()?;
        self.routes.close()?;
        self.stages.close()?;
        self.layers.close()
    }
}
