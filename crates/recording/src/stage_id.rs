//! The names of a recording's tensors.

use kengine_engine::Stage;

/// Logits less their log total, of which those far below the largest are clipped to minus infinity.
pub const LOG_PROBS: &str = "kl-base";
pub const EXPERTS: &str = "experts";
pub const WEIGHTS: &str = "weights";
pub const SCORES: &str = "scores";

/// The suffix of a stage log's digest tensors. Each row describes one forward pass: its number of rows, bf16 hash, sum,
/// sum of squares and largest magnitude.
pub const SPAN: &str = "span";

pub fn in_layer(layer: usize, name: &str) -> String {
    format!("layers.{layer}.{name}")
}

pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("layers.")?.split_once('.')?;
    Some((layer.parse::<u16>().ok().filter(|number| number.to_string() == layer)?.into(), rest))
}

/// A stage in its layer, or the logits. Stage ids sort in the order of computation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StageId {
    Embed,
    In(usize, Stage),
    FinalNorm,
    Logits,
}

impl StageId {
    pub fn new(layer: Option<usize>, stage: &str) -> Option<Self> {
        let Some(layer) = layer else {
            return [Self::Embed, Self::FinalNorm, Self::Logits].into_iter().find(|stage_id| stage_id.stage() == stage);
        };
        let stage = Stage::ALL.into_iter().find(|known| known.is_in_layer() && known.name() == stage)?;
        Some(Self::In(layer, stage))
    }

    pub fn named(tensor: &str) -> Option<Self> {
        split_layer(tensor).map_or_else(|| Self::new(None, tensor), |(layer, stage)| Self::new(Some(layer), stage))
    }

    pub fn layer(self) -> Option<usize> {
        let Self::In(layer, _) = self else { return None };
        Some(layer)
    }

    pub fn stage(self) -> &'static str {
        match self {
            Self::Embed => Stage::Embed.name(),
            Self::In(_, stage) => stage.name(),
            Self::FinalNorm => Stage::FinalNorm.name(),
            Self::Logits => "logits",
        }
    }

    pub fn tensor(self) -> String {
        self.layer().map_or(self.stage().to_owned(), |layer| in_layer(layer, self.stage()))
    }
}
