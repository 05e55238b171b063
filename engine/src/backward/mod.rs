//! The backward pass, which gives the gradients  of activations.
//!
//! A forward pass over whole items keeps each layer's input and routing. From the top down, each layer then runs again
//! on a [`Tape`], which is played backwards and dropped. The choices of experts and of positions are held fixed.

mod head;
mod tape;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kengine_base::{CancelToken, ErrorKind};

use crate::adjoints::Adjoints;
use crate::architecture::Architecture;
use crate::backend::{Backend, CacheSlot, LayerCaches, Retention};
use crate::forward::Step;
use crate::{
    Access, Batch, BatchRow, DeviceMatrix, Goal, Gradient, Hooks, Kernel, LogitsSink, Loss, Matrix, NoHooks,
    Precisions, Routing, Row, SavedState, Scores, Site, Stage, Variable,
};
use tape::Tape;

/// A tape is played back for this many losses at once, which bounds the memory of its gradients.
const LOSSES_AT_ONCE: usize = 4;

/// A goal source receives logits as a [`LogitsSink`] does, and returns a goal for each of their rows.
pub type GoalSource<'a> = dyn FnMut(&[usize], &DeviceMatrix) -> Result<Vec<Goal>> + Send + 'a;

pub(crate) struct Backward<'a, B> {
    backend: &'a B,
    /// This kernel runs the softmax of the logits, which stays on the host.
    kernel: Kernel,
    architecture: &'a Architecture,
    cancel: &'a CancelToken,
    batch: &'a [BatchRow],
    rows: Vec<Row>,
    slots: Vec<CacheSlot>,
}

impl<'a, B: Adjoints> Backward<'a, B> {
    pub fn new(
        backend: &'a B,
        kernel: Kernel,
        architecture: &'a Architecture,
        cancel: &'a CancelToken,
        batch: &'a [BatchRow],
    ) -> Result<Self> {
        let mut slots = Vec::new();
        for (cache, item) in batch.chunk_by(|a, b| a.context == b.context).enumerate() {
            ensure!(
                item.iter().zip(0..).all(|(entry, position)| entry.row.position == position),
                "the backward pass needs whole items"
            );
            slots.extend((0..item.len()).map(|position| CacheSlot { cache, position, stored: true }));
        }
        Ok(Self {
            backend,
            kernel,
            architecture,
            cancel,
            batch,
            rows: batch.iter().map(|entry| entry.row).collect(),
            slots,
        })
    }

    /// Runs the forward pass with `hooks`, and then lends them the gradients of `losses` that they ask for.
    pub fn run(&self, losses: &[Loss], hooks: &mut dyn Hooks, goals: &mut GoalSource) -> Result<()> {
        let layers = self.architecture.layers.len();
        let (mut keeper, mut inputs) = (RoutingKeeper { hooks, routing: None }, Vec::new());
        let mut state = self.pause_after(self.backend, 0..0, None, &mut keeper)?;
        for layer in 0..layers {
            let next = self.pause_after(self.backend, layer..layer + 1, Some(state.clone()), &mut keeper)?;
            inputs.push((std::mem::replace(&mut state, next), keeper.routing.take()));
        }
        let mut gradients = self.through_head(state, losses, hooks, goals)?;

        let lowest = self.lowest_layer(losses, hooks);
        for (layer, (state, routing)) in inputs.into_iter().enumerate().skip(lowest).rev() {
            let tape = Tape::new(self.backend, routing.as_ref());
            self.pause_after(&tape, layer..layer + 1, Some(state), &mut NoHooks)?;
            let play_back = |(losses, gradient): (&[Loss], B::Tensor)| {
                self.cancel.check()?;
                tape.play_back(gradient, |variable, gradient| self.lend(hooks, losses, variable, Some(layer), gradient))
            };
            gradients = losses.chunks(LOSSES_AT_ONCE).zip(gradients).map(play_back).collect::<Result<_>>()?;
        }
        let mut chunks = losses.chunks(LOSSES_AT_ONCE).zip(&mut gradients);
        chunks
            .try_for_each(|(losses, gradient)| self.lend(hooks, losses, Variable::Stage(Stage::Embed), None, gradient))
    }

    /// Runs the head, and returns the gradient of the last layer's output for each chunk of the losses.
    fn through_head(
        &self,
        state: SavedState,
        losses: &[Loss],
        hooks: &mut dyn Hooks,
        goals: &mut GoalSource,
    ) -> Result<Vec<B::Tensor>> {
        let (backend, count, layers) = (self.backend, self.rows.len(), self.architecture.layers.len());
        let hidden = backend.restore(state.hidden.clone())?;
        let empty = |chunk: &[Loss]| Matrix::zeros(chunk.len() * count, B::width(&hidden));
        let mut normed: Vec<Matrix> = losses.chunks(LOSSES_AT_ONCE).map(empty).collect();
        self.step(self.backend, layers..layers, Some(state), None, hooks, &mut |rows, logits| {
            let gradients = head::gradients(
                backend,
                self.kernel,
                self.architecture,
                &*logits.to_host()?,
                &goals(rows, logits)?,
                losses,
            )?;
            for (loss, gradient) in gradients.iter().enumerate() {
                for (row, values) in rows.iter().zip(gradient.rows()) {
                    normed[loss / LOSSES_AT_ONCE].row_mut(loss % LOSSES_AT_ONCE * count + row).copy_from_slice(values);
                }
            }
            Ok(())
        })?;
        let through_norm = |(losses, gradient): (&[Loss], Matrix)| {
            let mut gradient = backend.upload(gradient)?;
            self.lend(hooks, losses, Variable::Stage(Stage::FinalNorm), None, &mut gradient)?;
            backend.norm_adjoint(&gradient, &hidden, &self.architecture.final_norm)
        };
        losses.chunks(LOSSES_AT_ONCE).zip(normed).map(through_norm).collect()
    }

    /// The lowest layer that must be played back for the gradients that `hooks` want.
    fn lowest_layer(&self, losses: &[Loss], hooks: &dyn Hooks) -> usize {
        let wants = |by: Variable, layer: Option<usize>| {
            losses.iter().any(|&loss| hooks.access(Site::Gradient { gradient: Gradient { loss, by }, layer }).is_some())
        };
        let variables = || Stage::ALL.map(Variable::Stage).into_iter().chain([Variable::Gates]);
        let layers = self.architecture.layers.len();
        let is_needed =
            |&layer: &usize| wants(Variable::Stage(Stage::Embed), None) || variables().any(|by| wants(by, Some(layer)));
        (0..layers).find(is_needed).unwrap_or(layers)
    }

    fn lend(
        &self,
        hooks: &mut dyn Hooks,
        losses: &[Loss],
        by: Variable,
        layer: Option<usize>,
        stacked: &mut B::Tensor,
    ) -> Result<()> {
        let count = self.rows.len();
        // The gates' gradient is NaN on purpose, so a fault is looked for in the gradients that lead to it.
        if by == Variable::Stage(Stage::MoeOut)
            && let Some(index) = self.backend.first_non_finite_row(stacked)?
        {
            let (gradient, row) = (Gradient { loss: losses[index / count], by }, self.rows[index % count]);
            return Err(ErrorKind::Model.error(format!("{gradient} holds NaN or infinity at {row}")));
        }
        let sites = losses.iter().map(|&loss| Site::Gradient { gradient: Gradient { loss, by }, layer }).enumerate();
        let wanted: Vec<(usize, Site)> = sites.filter(|&(_, site)| hooks.access(site).is_some()).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        self.backend.lend(stacked, Access::Read, |stacked| {
            wanted.into_iter().try_for_each(|(place, site)| {
                let rows = stacked.rows().skip(place * count).take(count);
                hooks.matrix(site, &self.rows, &mut Matrix::from_rows(stacked.width(), rows))
            })
        })
    }

    fn pause_after<On: Backend>(
        &self,
        backend: &On,
        layers: Range<usize>,
        state: Option<SavedState>,
        hooks: &mut dyn Hooks,
    ) -> Result<SavedState> {
        let end = Some(layers.end);
        self.step(backend, layers, state, end, hooks, &mut |_, _| Ok(()))?.context("the pass did not pause")
    }

    /// Runs some layers on caches that last only for the call, since every item is whole.
    fn step<On: Backend>(
        &self,
        backend: &On,
        layers: Range<usize>,
        resume: Option<SavedState>,
        pause_before: Option<usize>,
        hooks: &mut dyn Hooks,
        sink: &mut LogitsSink,
    ) -> Result<Option<SavedState>> {
        let items = self.slots.last().map_or(0, |slot| slot.cache + 1);
        let mut caches = vec![vec![LayerCaches::default(); layers.end]; items];
        let Self { architecture, cancel, rows, slots, .. } = self;
        let (caches, precisions) = (caches.iter_mut().map(Vec::as_mut_slice).collect(), Precisions::F32);
        let retentions = &vec![Retention { closes: true, ..Retention::default() }; items];
        let step = Step { backend, architecture, precisions, cancel, hooks, rows, slots, caches, retentions };
        step.run(Batch { resume, pause_before, ..Batch::new(self.batch.to_vec(), precisions) }, layers, sink)
    }
}

/// Passes every call on to `hooks`, and keeps the routing as they leave it.
struct RoutingKeeper<'a> {
    hooks: &'a mut dyn Hooks,
    routing: Option<Routing>,
}

impl Hooks for RoutingKeeper<'_> {
    fn access(&self, site: Site) -> Option<Access> {
        self.hooks.access(site)
    }

    fn matrix(&mut self, site: Site, rows: &[Row], values: &mut Matrix) -> Result<()> {
        self.hooks.matrix(site, rows, values)
    }

    fn scores(&mut self, layer: usize, rows: &[Row], scores: &mut Scores) -> Result<()> {
        self.hooks.scores(layer, rows, scores)
    }

    fn routing(&mut self, layer: usize, rows: &[Row], routing: &mut Routing) -> Result<()> {
        self.hooks.routing(layer, rows, routing)?;
        self.routing = Some(routing.clone());
        Ok(())
    }
}
