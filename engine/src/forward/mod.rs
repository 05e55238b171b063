//! The one forward pass: every job, family and backend goes through [`Step::run`].

mod attention;
mod selection;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::Result;
use kengine_base::{CancelToken, ErrorKind};
use rayon::prelude::*;

use crate::architecture::{Architecture, Block, Layer, Moe, Operator};
use crate::backend::{Backend, CacheSlot, LayerCaches};
use crate::batch::Selection;
use crate::matrix::{VALUES_PER_TASK, is_finite};
use crate::{Batch, BatchRow, Hooks, LogitsSink, Matrix, Precisions, Row, SavedState, Scores, Site, Stage};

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
    /// The layers of each KV cache that the batch uses.
    pub caches: Vec<&'a mut [LayerCaches<B::Cache>]>,
    /// The indices in `caches` of the caches that this batch closes.
    pub closing: &'a [usize],
}

/// What every layer's attention needs to know about the rows.
struct Positions<B: Backend> {
    rotations: B::Tensor,
    /// A plan for each size of window.
    plans: BTreeMap<Option<usize>, B::AttentionPlan>,
    /// The positions that the last indexer selected for each row.
    picks: Vec<Selection>,
}

impl<B: Backend> Step<'_, B> {
    pub fn run(mut self, batch: Batch, layers: Range<usize>, sink: &mut LogitsSink) -> Result<Option<SavedState>> {
        let Self { backend, architecture, precisions, .. } = self;
        let (mut residual, picks) = match batch.resume {
            Some(state) => (backend.upload(state.hidden)?, state.picks),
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
        let rotations = backend.upload(architecture.rope.rotations(self.rows))?;
        let mut positions = Positions { rotations, plans: BTreeMap::new(), picks };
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
                hidden: backend.download(residual)?,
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
            residual = self.stage(layer.residual_stage(place), Some(index), residual)?;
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
            Operator::Dense(mlp) => backend.mlp(&input, mlp, None, precisions.experts)?,
            Operator::Moe(moe) => self.moe(layer, moe, &input)?,
        };
        let output = self.stage(stages.output, Some(layer), output)?;
        let Some(norm) = &block.post_norm else { return Ok(output) };
        self.stage(stages.post_norm, Some(layer), backend.norm(&output, norm, precisions.norms)?)
    }

    fn moe(&mut self, layer: usize, moe: &Moe, input: &B::Tensor) -> Result<B::Tensor> {
        let Self { backend, precisions, .. } = *self;
        let routing = backend.route(backend.linear(input, &moe.router, precisions.router)?, |mut logits| {
            // The router logits go to the host anyway, so a hook on them costs no further transfer.
            let site = Site::Stage { stage: Stage::Router, layer: Some(layer) };
            if self.hooks.access(site).is_some() {
                self.hooks.matrix(site, self.rows, &mut logits)?;
            }
            ensure_finite(&logits, self.rows, || format!("the router logits of layer {layer}"))?;
            Scores::new(moe.rule.clone(), logits).route_with(self.hooks, layer, self.rows)
        });
        let groups = routing?.groups();
        let mut mixture = backend.experts(input, &moe.experts, &groups, precisions.experts)?;
        for (index, group) in groups.iter().enumerate() {
            let site = Site::Contribution { layer, expert: group.expert };
            if let Some(access) = self.hooks.access(site) {
                let rows: Vec<Row> = group.rows.iter().map(|&row| self.rows[row]).collect();
                let contribution = backend.contribution(&mut mixture, index)?;
                backend.lend(contribution, access, |values| self.hooks.matrix(site, &rows, values))?;
            }
        }
        let mut output = backend.accumulate(input, &groups, mixture, precisions.experts)?;
        if let Some(shared) = &moe.shared {
            let gate =
                moe.shared_gate.as_ref().map(|gate| backend.linear(input, gate, precisions.experts)).transpose()?;
            let shared = backend.mlp(input, shared, gate.as_ref(), precisions.experts)?;
            let shared = self.stage(Stage::MoeShared, Some(layer), shared)?;
            backend.add_scaled(&mut output, &shared, 1.0, precisions.experts)?;
        }
        Ok(output)
    }

    fn head(&mut self, normed: &B::Tensor, rows: &[BatchRow], sink: &mut LogitsSink) -> Result<()> {
        let (backend, precision) = (self.backend, self.precisions.head);
        let wanted: Vec<usize> = (0..rows.len()).filter(|&index| rows[index].wants_logits).collect();
        for indices in wanted.chunks(HEAD_ROWS) {
            let mut logits =
                backend.linear(&backend.select_rows(normed, indices)?, &self.architecture.head, precision)?;
            backend.divide(&mut logits, self.architecture.logits_divisor, precision)?;
            let mut logits = backend.download(logits)?;
            let rows: Vec<Row> = indices.iter().map(|&index| self.rows[index]).collect();
            ensure_finite(&logits, &rows, || "the logits".into())?;
            if self.hooks.access(Site::Logits).is_some() {
                self.hooks.matrix(Site::Logits, &rows, &mut logits)?;
            }
            sink(indices, &logits)?;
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
fn ensure_finite(values: &Matrix, rows: &[Row], what: impl Fn() -> String) -> Result<()> {
    let by_row = values.values().par_chunks(values.width()).with_min_len(VALUES_PER_TASK.div_ceil(values.width()));
    if let Some(index) = by_row.position_first(|row| !is_finite(row)) {
        return Err(ErrorKind::Model.error(format!("{} hold NaN or infinity at {}: a weight is damaged or a value overflowed (the stage-dump probe shows where)", what(), rows[index])));
    }
    Ok(())
}
