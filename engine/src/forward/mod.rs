//! The one forward pass: every job, family and backend goes through [`Step::run`].

mod attention;
mod picks;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::{Result, bail};
use rayon::prelude::*;

use crate::architecture::{Architecture, FeedForward, Moe, Norm};
use crate::backend::{Attendance, Backend, LayerCaches};
use crate::batch::Picks;
use crate::matrix::{VALUES_PER_TASK, is_finite};
use crate::{Batch, Hooks, LogitsSink, Matrix, Precisions, Row, SavedState, Scores, Seat, Site, Stage};

/// The head runs on this many rows at a time, because a row of logits is large.
const HEAD_ROWS: usize = 96;

/// One batch on its way through the model.
pub(crate) struct Step<'a, B: Backend> {
    pub backend: &'a B,
    pub architecture: &'a Architecture,
    pub precisions: Precisions,
    pub hooks: &'a mut dyn Hooks,
    pub rows: &'a [Row],
    pub attendance: &'a [Attendance],
    /// For each cache that the batch uses, its layers.
    pub caches: Vec<&'a mut [LayerCaches<B::Cache>]>,
    /// Those of `caches` that end with this batch.
    pub closing: &'a [usize],
}

/// What every layer's attention needs to know about the rows.
struct Positions<B: Backend> {
    rotations: B::Tensor,
    /// By window.
    seatings: BTreeMap<Option<usize>, B::Seating>,
    /// For each row, from the last indexer.
    picks: Vec<Picks>,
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
        let mut positions = Positions { rotations, seatings: BTreeMap::new(), picks };
        for window in architecture.layers[layers.clone()].iter().map(|layer| layer.attention.window) {
            if let Entry::Vacant(entry) = positions.seatings.entry(window) {
                entry.insert(backend.seat(self.attendance, window)?);
            }
        }
        for layer in layers.clone() {
            crate::interrupt::check()?;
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
        self.head(&normed, &batch.seats, sink)?;
        Ok(None)
    }

    fn layer(&mut self, index: usize, mut residual: B::Tensor, positions: &mut Positions<B>) -> Result<B::Tensor> {
        let (backend, layer) = (self.backend, &self.architecture.layers[index]);
        let (at, multiplier, precisions) = (Some(index), self.architecture.residual_multiplier, self.precisions);

        let input = self.stage(Stage::AttnIn, at, backend.norm(&residual, &layer.attention_norm, precisions.norms)?)?;
        let output = self.attention(index, &layer.attention, &input, positions)?;
        let output = self.stage(Stage::AttnOut, at, output)?;
        let output =
            self.output_norm(Stage::AttnPost, index, layer.output_norms.as_ref().map(|[first, _]| first), output)?;
        backend.add_scaled(&mut residual, &output, multiplier, precisions.residual)?;
        let mut residual = self.stage(Stage::ResidMid, at, residual)?;

        let input = self.stage(Stage::MoeIn, at, backend.norm(&residual, &layer.moe_norm, precisions.norms)?)?;
        let output = match &layer.feed_forward {
            FeedForward::Dense(mlp) => backend.mlp(&input, mlp, None, precisions.experts)?,
            FeedForward::Moe(moe) => self.moe(index, moe, &input)?,
        };
        let output = self.stage(Stage::MoeOut, at, output)?;
        let output =
            self.output_norm(Stage::MoePost, index, layer.output_norms.as_ref().map(|[_, second]| second), output)?;
        backend.add_scaled(&mut residual, &output, multiplier, precisions.residual)?;
        self.stage(Stage::ResidOut, at, residual)
    }

    fn output_norm(&mut self, stage: Stage, layer: usize, norm: Option<&Norm>, output: B::Tensor) -> Result<B::Tensor> {
        let Some(norm) = norm else { return Ok(output) };
        self.stage(stage, Some(layer), self.backend.norm(&output, norm, self.precisions.norms)?)
    }

    fn moe(&mut self, layer: usize, moe: &Moe, input: &B::Tensor) -> Result<B::Tensor> {
        let Self { backend, precisions, .. } = *self;
        // They go to the host anyway, so a subscriber costs no further transfer.
        let mut logits = backend.download(backend.linear(input, &moe.router, precisions.router)?)?;
        let site = Site::Stage { stage: Stage::Router, layer: Some(layer) };
        if self.hooks.access(site).is_some() {
            self.hooks.matrix(site, self.rows, &mut logits)?;
        }
        ensure_finite(&logits, self.rows, || format!("the router logits of layer {layer}"))?;
        let groups = Scores::new(moe.rule.clone(), logits).route_with(self.hooks, layer, self.rows)?.groups();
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

    fn head(&mut self, normed: &B::Tensor, seats: &[Seat], sink: &mut LogitsSink) -> Result<()> {
        let (backend, precision) = (self.backend, self.precisions.head);
        let wanted: Vec<usize> = (0..seats.len()).filter(|&index| seats[index].wants_logits).collect();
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
        let site = Site::Stage { stage, layer };
        if let Some(access) = self.hooks.access(site) {
            self.backend.lend(&mut tensor, access, |values| self.hooks.matrix(site, self.rows, values))?;
        }
        Ok(tensor)
    }
}

/// Top-k and argmax would turn a NaN into a plausible choice.
fn ensure_finite(values: &Matrix, rows: &[Row], what: impl Fn() -> String) -> Result<()> {
    let by_row = values.values().par_chunks(values.width()).with_min_len(VALUES_PER_TASK.div_ceil(values.width()));
    if let Some(index) = by_row.position_first(|row| !is_finite(row)) {
        bail!(
            "{} hold NaN or infinity at {}: a weight is damaged or a value overflowed (the stage-dump probe shows where)",
            what(),
            rows[index]
        );
    }
    Ok(())
}
