//! The one forward pass: every job, family and backend goes through [`Step::run`].

use std::ops::Range;

use anyhow::{Result, bail};

use crate::architecture::{Architecture, Attention, Moe};
use crate::backend::{Attendance, Backend};
use crate::{Batch, Hooks, LogitsSink, Matrix, Row, SavedState, Scores, Seat, Site, Stage};

/// The head runs on this many rows at a time, because a row of logits is large.
const HEAD_ROWS: usize = 96;

/// One batch on its way through the model.
pub(crate) struct Step<'a, B: Backend> {
    pub backend: &'a B,
    pub architecture: &'a Architecture,
    pub hooks: &'a mut dyn Hooks,
    pub rows: &'a [Row],
    pub attendance: &'a [Attendance],
    /// For each cache that the batch uses, its layers.
    pub caches: Vec<&'a mut [B::Cache]>,
    /// Those of `caches` that end with this batch.
    pub closing: &'a [usize],
}

impl<B: Backend> Step<'_, B> {
    pub fn run(mut self, batch: Batch, layers: Range<usize>, sink: &mut LogitsSink) -> Result<Option<SavedState>> {
        let (backend, architecture) = (self.backend, self.architecture);
        let mut residual = match batch.resume {
            Some(state) => backend.upload(state.hidden)?,
            None => {
                let tokens: Vec<u32> = self.rows.iter().map(|row| row.token).collect();
                let embedded = backend.embed(&architecture.embedding, &tokens, architecture.embedding_multiplier)?;
                self.stage(Stage::Embed, None, embedded)?
            }
        };
        let rotations = backend.upload(architecture.rope.rotations(self.rows))?;
        for layer in layers.clone() {
            residual = self.layer(layer, residual, &rotations)?;
        }
        if batch.pause_before.is_some() {
            return Ok(Some(SavedState { next_layer: layers.end, hidden: backend.download(residual)? }));
        }
        let normed = self.stage(Stage::FinalNorm, None, backend.norm(&residual, &architecture.final_norm)?)?;
        self.head(&normed, &batch.seats, sink)?;
        Ok(None)
    }

    fn layer(&mut self, index: usize, mut residual: B::Tensor, rotations: &B::Tensor) -> Result<B::Tensor> {
        let (backend, layer) = (self.backend, &self.architecture.layers[index]);
        let (at, multiplier) = (Some(index), self.architecture.residual_multiplier);

        let input = self.stage(Stage::AttnIn, at, backend.norm(&residual, &layer.attention_norm)?)?;
        let output = self.attention(index, &layer.attention, &input, rotations)?;
        let output = self.stage(Stage::AttnOut, at, output)?;
        backend.add_scaled(&mut residual, &output, multiplier)?;
        let mut residual = self.stage(Stage::ResidMid, at, residual)?;

        let input = self.stage(Stage::MoeIn, at, backend.norm(&residual, &layer.moe_norm)?)?;
        let output = self.moe(index, &layer.moe, &input)?;
        let output = self.stage(Stage::MoeOut, at, output)?;
        backend.add_scaled(&mut residual, &output, multiplier)?;
        self.stage(Stage::ResidOut, at, residual)
    }

    fn attention(
        &mut self,
        layer: usize,
        attention: &Attention,
        input: &B::Tensor,
        rotations: &B::Tensor,
    ) -> Result<B::Tensor> {
        let backend = self.backend;
        let mut queries = backend.linear(input, &attention.q_proj)?;
        let mut keys = backend.linear(input, &attention.k_proj)?;
        let values = backend.linear(input, &attention.v_proj)?;
        backend.rotate(&mut queries, rotations)?;
        backend.rotate(&mut keys, rotations)?;
        let mut caches: Vec<&mut B::Cache> = self.caches.iter_mut().map(|layers| &mut layers[layer]).collect();
        let mixed = backend.attend([&queries, &keys, &values], attention.heads, self.attendance, &mut caches)?;
        self.closing.iter().for_each(|&cache| *caches[cache] = B::Cache::default());
        backend.linear(&mixed, &attention.o_proj)
    }

    fn moe(&mut self, layer: usize, moe: &Moe, input: &B::Tensor) -> Result<B::Tensor> {
        let backend = self.backend;
        let logits = self.stage(Stage::Router, Some(layer), backend.linear(input, &moe.router)?)?;
        let logits = backend.download(logits)?;
        ensure_finite(&logits, self.rows, || format!("the router logits of layer {layer}"))?;
        let groups = Scores::new(moe.rule, logits).route_with(self.hooks, layer, self.rows)?.groups();
        let mut contributions = backend.experts(input, &moe.experts, &groups)?;
        for (group, contribution) in groups.iter().zip(&mut contributions) {
            let site = Site::Contribution { layer, expert: group.expert };
            if let Some(access) = self.hooks.access(site) {
                let rows: Vec<Row> = group.rows.iter().map(|&row| self.rows[row]).collect();
                backend.lend(contribution, access, |values| self.hooks.matrix(site, &rows, values))?;
            }
        }
        backend.accumulate(input, &groups, &contributions)
    }

    fn head(&mut self, normed: &B::Tensor, seats: &[Seat], sink: &mut LogitsSink) -> Result<()> {
        let backend = self.backend;
        let wanted: Vec<usize> = (0..seats.len()).filter(|&index| seats[index].wants_logits).collect();
        for indices in wanted.chunks(HEAD_ROWS) {
            let mut logits = backend.linear(&backend.select_rows(normed, indices)?, &self.architecture.head)?;
            backend.divide(&mut logits, self.architecture.logits_divisor)?;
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
    if let Some(index) = values.first_non_finite_row() {
        bail!(
            "{} hold NaN or infinity at {}: a weight is damaged or a value overflowed (the stage-dump probe shows where)",
            what(),
            rows[index]
        );
    }
    Ok(())
}
