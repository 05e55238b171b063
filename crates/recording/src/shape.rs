//! What a run says about the sizes of its model.

use anyhow::{Result, ensure};
use kengine_engine::ModelInfo;
use kengine_store::ModelRecord;

#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub layers: Option<usize>,
    pub expert_layers: Option<Vec<usize>>,
    pub experts: Option<usize>,
    pub top_k: Option<usize>,
    pub hidden_size: Option<usize>,
    pub vocab_size: Option<usize>,
}

impl From<&ModelInfo> for Shape {
    fn from(info: &ModelInfo) -> Self {
        Self {
            layers: Some(info.layers),
            expert_layers: Some(info.expert_layers.clone()),
            experts: Some(info.experts),
            top_k: Some(info.top_k),
            hidden_size: Some(info.hidden_size),
            vocab_size: Some(info.vocab_size),
        }
    }
}

impl From<&ModelRecord> for Shape {
    fn from(model: &ModelRecord) -> Self {
        let ModelRecord { layers, expert_layers, experts, top_k, hidden_size, vocab_size, .. } = model.clone();
        Self { layers, expert_layers, experts, top_k, hidden_size, vocab_size }
    }
}

impl Shape {
    /// Fails if the shapes differ in any size that both know. `names` are what the error calls the two.
    pub fn check_same(&self, other: &Self, names: [&str; 2]) -> Result<()> {
        let sizes = |shape: &Self| {
            let expert_layers = shape.expert_layers.as_ref().map(Vec::len);
            [shape.layers, expert_layers, shape.experts, shape.top_k, shape.hidden_size, shape.vocab_size]
        };
        let nouns = [
            "layers",
            "layers with experts",
            "experts",
            "experts a token",
            "hidden values",
            "tokens in its vocabulary",
        ];
        for (noun, (ours, theirs)) in nouns.into_iter().zip(sizes(self).into_iter().zip(sizes(other))) {
            let Some((ours, theirs)) = ours.zip(theirs) else { continue };
            ensure!(ours == theirs, "different shapes: {} has {ours} {noun}, and {} has {theirs}", names[0], names[1]);
        }
        Ok(())
    }
}
