//! What a comparison finds.

use serde::Serialize;
use serde_json::Value as Json;

use super::{Divergence, Flip, RoutePair, RoutersAtFlip, SideSummary, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub tally: Tally,
    pub band_gate: Option<BandGate>,
    /// The mean number of experts that both runs chose for a token, out of `top_k`.
    pub overlap: Option<f64>,
    pub top_k: Option<usize>,
    pub full_agreement: Option<f64>,
    pub first_divergence: Option<Divergence>,
    pub first_beyond_rounding: Option<Divergence>,
    pub first_route_difference: Option<RoutePair>,
    /// The number of rows of stages and logits that were compared.
    pub rows_compared: usize,
    /// The precision whose ULPs are counted. `rounding_ulps` is how many of them rounding explains.
    pub ulps_of: &'static str,
    pub rounding_ulps: f64,
    pub reference: SideSummary,
    pub candidate: SideSummary,
    pub not_compared: Vec<String>,
    /// The first prompts. This list and `first_flips` are cut short, and the tables have all rows.
    pub prompts: Vec<PromptRow>,
    pub first_flips: Vec<FlipRow>,
    pub layers: Vec<LayerRow>,
}

/// A prompt is in band unless its first flip, where a free run would part, has a gap beyond the band.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct BandGate {
    pub prompts: usize,
    pub in_band: usize,
    /// The largest gap among the first flips that are in band.
    pub worst_gap: f64,
}

#[derive(Debug, Serialize)]
pub struct PromptRow {
    pub item: usize,
    pub id: Option<Json>,
    #[serde(flatten)]
    pub tally: Tally,
    pub in_band: Option<bool>,
    pub final_logits_gap: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct FlipRow {
    #[serde(flatten)]
    pub flip: Flip,
    #[serde(flatten)]
    pub routers: RoutersAtFlip,
}

/// A row of the table `layers`. Its stage figures are those of the last stage that was compared in the layer.
#[derive(Debug, Serialize)]
pub struct LayerRow {
    pub layer: usize,
    pub stage: Option<&'static str>,
    /// The share of rows that differ.
    pub differing: Option<f64>,
    pub ulps: Option<f64>,
    pub error: Option<f64>,
    pub sum_drift: Option<f64>,
    pub overlap: Option<f64>,
    pub full_agreement: Option<f64>,
}
