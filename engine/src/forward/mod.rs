//! The one forward pass: every job, family and backend goes through [`Step::run`].

mod attention;
mod moe;
mod recurrent;
mod selection;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::{Error, Result};
use kengine_base::{CancelToken, ErrorKind};

use crate::architecture::{Architecture, Block, Layer, Operator};
use crate::backend::{Backend, CacheSlot, LayerCaches, Retention};
use crate::batch::Selection;
use crate::{Batch, BatchRow, Hooks, LogitsSink, Precisions, Row, SavedState, Site, Stage};

/// The head runs on this many rows at a time, because a row of logits is large.
const HEAD_ROWS: usize = 96;

/// One batch on its way through the model.
pub(crate) struct Step<'a, B: Backend> {
    pub backend: &'a B,
    pub architecture: &'a Architecture,
    pub precisions: Precisions,
    pub cancel: &'a CancelToken,
    pub hooks: &'a mut dyn Hooks,
    pub rows: &'a [Row],
    pub slots: &'a [CacheSlot],
    /// The layers of each cache that the batch uses.
    pub caches: Vec<&'a mut [LayerCaches<B::Cache>]>,
    /// What each of those caches must retain.
    pub retentions: &'a [Retention],
}

/// What every layer's attention needs to know about the rows.
struct Positions<B: Backend> {
    /// The cosines and sines of each kind of RoPE.
    rotations: Vec<B::Tensor>,
    /// A plan for each size of window.
    plans: BTreeMap<Option<usize>, B::AttentionPlan>,
    /// The positions that the last indexer selected for each row.
    picks: Vec<Selection>,
}

impl<B: Backend> Step<'_, B> {
    pub fn run(mut self, batch: Batch, layers: Range<usize>, sink: &mut LogitsSink) -> Result<Option<SavedState>> {
        let Self { backend, architecture, precisions, .. } = self;
        let (mut residual, picks) = match batch.resume {
            Some(state) => (backend.restore(state.hidden)?, state.picks),
            None => {
                let tokens: Vec<u32> = self.rows.iter().map(|row| row.token).collect();
                let embedded = backend.embed(
                    &architecture.embedding,
                    &tokens,
                    architecture.embedding_multiplier,
                    precisions.residual,
                )?;
                (self.stage(Stage::Embed, None, embedded)?, vec![None; tokens.len()])
            }
        };
        let rotations = architecture.ropes.iter().map(|rope| backend.upload(rope.rotations(self.rows)));
        let mut positions = Positions { rotations: rotations.collect::<Result<_>>()?, plans: BTreeMap::new(), picks };
        for window in
            architecture.layers[layers.clone()].iter().filter_map(Layer::attention).map(|attention| attention.window)
        {
            if let Entry::Vacant(entry) = positions.plans.entry(window) {
                entry.insert(backend.plan_attention(self.slots, window)?);
            }
        }
        for layer in layers.clone() {
            self.cancel.check()?;
            residual = self.layer(layer, residual, &mut positions)?;
        }
        if batch.pause_before.is_some() {
            return Ok(Some(SavedState {
                next_layer: layers.end,
                hidden: backend.keep(residual),
                picks: positions.picks,
            }));
        }
        let normed = backend.norm(&residual, &architecture.final_norm, precisions.norms)?;
        let normed = self.stage(Stage::FinalNorm, None, normed)?;
        self.head(&normed, &batch.rows, sink)?;
        Ok(None)
    }

    fn layer(&mut self, index: usize, mut residual: B::Tensor, positions: &mut Positions<B>) -> Result<B::Tensor> {
        let layer = &self.architecture.layers[index];
        for (place, block) in layer.blocks.iter().enumerate() {
            let output = self.block(index, block, &residual, positions)?;
            let multiplier = self.architecture.residual_multiplier;
            self.backend.add_scaled(&mut residual, &output, multiplier, self.precisions.residual)?;
            let stage = layer.residual_stage(place);
            if let (Stage::ResidOut, Some(scale)) = (stage, &layer.scale) {
                residual = self.backend.multiply(&residual, scale, 1.0, self.precisions.residual)?;
            }
            residual = self.stage(stage, Some(index), residual)?;
        }
        Ok(residual)
    }

    /// Returns what the block adds to the residual stream.
    fn block(
        &mut self,
        layer: usize,
        block: &Block,
        residual: &B::Tensor,
        positions: &mut Positions<B>,
    ) -> Result<B::Tensor> {
        let (backend, precisions, stages) = (self.backend, self.precisions, block.stages());
        let input = self.stage(stages.input, Some(layer), backend.norm(residual, &block.norm, precisions.norms)?)?;
        let output = match &block.operator {
            Operator::Attention(attention) => self.attention(layer, attention, &input, positions)?,
            Operator::Recurrent(mixer) => self.recurrent(layer, mixer, &input)?,
            Operator::Dense(mlp) => backend.mlp(&input, mlp, None, precisions.experts)?,
            Operator::Moe(moe) => self.moe(layer, moe, &input)?,
        };
        let output = self.stage(stages.output, Some(layer), output)?;
        let Some(norm) = &block.post_norm else { return Ok(output) };
        self.stage(stages.post_norm, Some(layer), backend.norm(&output, norm, precisions.norms)?)
    }

    fn head(&mut self, normed: &B::Tensor, rows: &[BatchRow], sink: &mut LogitsSink) -> Result<()> {
        let (backend, precision) = (self.backend, self.precisions.head);
        let wanted: Vec<usize> = (0..rows.len()).filter(|&index| rows[index].wants_logits).collect();
        for indices in wanted.chunks(HEAD_ROWS) {
            let mut logits =
                backend.linear(&backend.select_rows(normed, indices)?, &self.architecture.head, precision)?;
            backend.divide(&mut logits, self.architecture.logits_divisor, precision)?;
            if let Some(cap) = self.architecture.logits_cap {
                backend.soft_cap(&mut logits, cap, precision)?;
            }

            let rows: Vec<Row> = indices.iter().map(|&index| self.rows[index]).collect();
            if let Some(index) = backend.first_non_finite_row(&logits)? {
                return Err(not_finite("the logits", rows[index]));
            }
            if let Some(access) = self.hooks.access(Site::Logits) {
                backend.lend(&mut logits, access, |values| self.hooks.matrix(Site::Logits, &rows, values))?;
            }
            sink(indices, &backend.keep(logits))?;
        }
        Ok(())
    }

    fn stage(&mut self, stage: Stage, layer: Option<usize>, mut tensor: B::Tensor) -> Result<B::Tensor> {
        self.backend.name(&tensor, stage);
        let site = Site::Stage { stage, layer };
        if let Some(access) = self.hooks.access(site) {
            self.backend.lend(&mut tensor, access, |values| self.hooks.matrix(site, self.rows, values))?;
        }
        Ok(tensor)
    }
}

/// Values are checked because top-k and argmax would turn a NaN into a plausible choice.
fn not_finite(what: &str, row: Row) -> Error {
    ErrorKind::Model.error(format!(
        "{what} hold NaN or infinity at {row}: a weight is damaged or a value overflowed (the stage-dump probe shows \
         where)"
    ))
}
