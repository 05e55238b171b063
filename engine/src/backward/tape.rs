//! A backend that computes on another and records each operation's adjoint. The one forward pass runs a layer on it,
//! and the record is then played backwards. So a family needs no backward code of its own.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use crate::Precision::F32;
use crate::adjoints::{Adjoints, AttentionTrace};
use crate::architecture::{Activation, Experts, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::backend::{AttentionParams, Backend, CacheSlot, Retention};
use crate::cpu::each_row;
use crate::inventory::Weight;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, DeviceMatrix, Matrix, Precision, Routing, Stage, Variable};

/// A tensor, with its place on the tape.
pub(super) struct Node<B: Adjoints> {
    id: usize,
    value: Arc<B::Tensor>,
}

impl<B: Adjoints> Node<B> {
    fn copied(&self) -> B::Tensor {
        B::Tensor::clone(&self.value)
    }
}

/// An adjoint takes its node's gradient, and returns its part of the gradient of each input node.
type Adjoint<'a, Tensor> = Box<dyn Fn(&Tensor) -> Result<Vec<(usize, Tensor)>> + Send + 'a>;

struct Record<'a, B: Backend> {
    /// The adjoint of each node. The first node is the layer's input.
    adjoints: Vec<Adjoint<'a, B::Tensor>>,
    names: Vec<(Variable, usize)>,
}

pub(super) struct Tape<'a, B: Adjoints> {
    backend: &'a B,
    /// The routing that the layer had in the forward pass, with the probes' edits.
    routing: Option<&'a Routing>,
    record: Mutex<Record<'a, B>>,
}

impl<'a, B: Adjoints> Tape<'a, B> {
    pub fn new(backend: &'a B, routing: Option<&'a Routing>) -> Self {
        Self { backend, routing, record: Mutex::new(Record { adjoints: Vec::new(), names: Vec::new() }) }
    }

    fn record(&self) -> MutexGuard<'_, Record<'a, B>> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn node(
        &self,
        value: impl Into<Arc<B::Tensor>>,
        adjoint: impl Fn(&B::Tensor) -> Result<Vec<(usize, B::Tensor)>> + Send + 'a,
    ) -> Node<B> {
        let mut record = self.record();
        record.adjoints.push(Box::new(adjoint));
        Node { id: record.adjoints.len() - 1, value: value.into() }
    }

    /// Records an operation with one input.
    fn unary(
        &self,
        input: &Node<B>,
        value: B::Tensor,
        adjoint: impl Fn(&B::Tensor) -> Result<B::Tensor> + Send + 'a,
    ) -> Node<B> {
        let id = input.id;
        self.node(value, move |gradient| Ok(vec![(id, adjoint(gradient)?)]))
    }

    fn id_of(&self, variable: Variable) -> Result<usize> {
        let found = self.record().names.iter().find(|(name, _)| *name == variable).map(|&(_, id)| id);
        found.with_context(|| format!("the layer has no {variable:?}"))
    }

    /// Turns the gradient of the layer's output into that of its input. `visit` sees that of each variable on the way.
    pub fn play_back(
        &self,
        output: B::Tensor,
        mut visit: impl FnMut(Variable, &mut B::Tensor) -> Result<()>,
    ) -> Result<B::Tensor> {
        let (last, record) = (self.id_of(Variable::Stage(Stage::ResidOut))?, self.record());
        let mut gradients: Vec<Option<B::Tensor>> = vec![None; record.adjoints.len()];
        gradients[last] = Some(output);
        for (id, adjoint) in record.adjoints.iter().enumerate().skip(1).rev() {
            // A node has no gradient if only a choice depends on it, as with an indexer's.
            let Some(mut gradient) = gradients[id].take() else { continue };
            record
                .names
                .iter()
                .filter(|&&(_, named)| named == id)
                .try_for_each(|&(name, _)| visit(name, &mut gradient))?;
            for (input, part) in adjoint(&gradient)? {
                match &mut gradients[input] {
                    Some(total) => self.backend.add_scaled(total, &part, 1.0, F32)?,
                    empty => *empty = Some(part),
                }
            }
        }
        gradients.swap_remove(0).context("the layer's output does not depend on its input")
    }
}

const OUTSIDE_LAYERS: &str = "the tape records only layers, which no hook sees";

impl<'a, B: Adjoints> Backend for Tape<'a, B> {
    type Tensor = Node<B>;
    type Cache = B::Cache;
    /// The adjoint of attention needs the rows and the window beside the backend's plan.
    type AttentionPlan = (B::AttentionPlan, Vec<CacheSlot>, Option<usize>);
    /// The experts' outputs are summed at once, since no hook sees them.
    type Mixture = Node<B>;

    fn spare_bytes(&self) -> Option<usize> {
        self.backend.spare_bytes()
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        self.backend.cache_bytes(heads, positions)
    }

    fn fork(&self, cache: &Self::Cache, positions: usize) -> Result<Self::Cache> {
        self.backend.fork(cache, positions)
    }

    fn upload(&self, matrix: Matrix) -> Result<Node<B>> {
        Ok(self.node(self.backend.upload(matrix)?, |_| Ok(Vec::new())))
    }

    fn download(&self, tensor: Node<B>) -> Result<Matrix> {
        self.backend.download(Arc::unwrap_or_clone(tensor.value))
    }

    fn keep(&self, tensor: Node<B>) -> DeviceMatrix {
        self.backend.keep(Arc::unwrap_or_clone(tensor.value))
    }

    fn restore(&self, matrix: DeviceMatrix) -> Result<Node<B>> {
        Ok(self.node(self.backend.restore(matrix)?, |_| Ok(Vec::new())))
    }

    fn first_non_finite_row(&self, tensor: &Node<B>) -> Result<Option<usize>> {
        self.backend.first_non_finite_row(&tensor.value)
    }

    fn lend(&self, _: &mut Node<B>, _: Access, _: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn select_rows(&self, _: &Node<B>, _: &[usize]) -> Result<Node<B>> {
        bail!(OUTSIDE_LAYERS)
    }

    fn embed(&self, _: &Weight, _: &[u32], _: f32, _: Precision) -> Result<Node<B>> {
        bail!(OUTSIDE_LAYERS)
    }

    fn divide(&self, _: &mut Node<B>, _: f32, _: Precision) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn soft_cap(&self, _: &mut Node<B>, _: f32, _: Precision) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn contribution<'m>(&self, _: &'m mut Node<B>, _: usize) -> Result<&'m mut Node<B>> {
        bail!(OUTSIDE_LAYERS)
    }

    fn name(&self, tensor: &Node<B>, stage: Stage) {
        self.record().names.push((Variable::Stage(stage), tensor.id));
    }

    fn route(&self, logits: Node<B>, _: impl FnOnce(Matrix) -> Result<Routing>) -> Result<Routing> {
        let (backend, routing) = (self.backend, self.routing.context("the layer's routing was not kept")?);
        let values = backend.download(logits.copied())?;
        ensure!(
            routing.scores().logits.values() == values.values() && routing.follows_rule(),
            "a probe has rewritten router logits or routing weights, and the backward pass cannot differentiate that"
        );
        self.name(&logits, Stage::Router);
        let rows = values.row_count();
        // Nothing reads the gates' value, so the logits stand in for it.
        let gates = self.unary(&logits, logits.copied(), move |gates| {
            let gates = backend.download(gates.clone())?;
            let mut logits = Matrix::unfilled(gates.row_count(), gates.width());
            each_row(&mut logits, F32, |index, row| routing.pull_back(index % rows, gates.row(index), row));
            backend.upload(logits)
        });
        self.record().names.push((Variable::Gates, gates.id));
        Ok(routing.clone())
    }

    fn experts(&self, input: &Node<B>, experts: &Experts, _: &[ExpertGroup], _: Precision) -> Result<Node<B>> {
        let (backend, input_id, gates) = (self.backend, input.id, self.id_of(Variable::Gates)?);
        let (output, trace) =
            backend.trace_experts(&input.value, experts, self.routing.context("there is no routing")?)?;
        Ok(self.node(output, move |gradient| {
            Ok(vec![
                (input_id, backend.experts_adjoint(gradient, &trace)?),
                (gates, backend.gates_adjoint(gradient, &trace)?),
            ])
        }))
    }

    fn accumulate(&self, _: &Node<B>, _: &[ExpertGroup], mixture: Node<B>, _: Precision) -> Result<Node<B>> {
        Ok(mixture)
    }

    fn mlp(&self, input: &Node<B>, mlp: &Mlp, gate: Option<&Node<B>>, _: Precision) -> Result<Node<B>> {
        let (backend, input_id, gate_id) = (self.backend, input.id, gate.map(|gate| gate.id));
        let (output, trace) = backend.trace_mlp(&input.value, mlp, gate.map(|gate| &*gate.value))?;
        Ok(self.node(output, move |gradient| {
            let mut parts = vec![(input_id, backend.mlp_adjoint(gradient, &trace)?)];
            if let Some(gate_id) = gate_id {
                parts.push((gate_id, backend.shared_gate_adjoint(gradient, &trace)?));
            }
            Ok(parts)
        }))
    }

    fn scan(
        &self,
        projected: &[&Node<B>],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: &mut [(&mut Self::Cache, Retention)],
        precision: Precision,
    ) -> Result<Node<B>> {
        let (ids, values): (Vec<_>, Vec<_>) = projected.iter().map(|node| (node.id, node.value.clone())).unzip();
        let (backend, scan, rows) = (self.backend, scan.clone(), rows.to_vec());
        let output = backend.scan(&Vec::from_iter(values.iter().map(Arc::as_ref)), &scan, &rows, caches, precision)?;
        Ok(self.node(output, move |gradient| {
            let parts =
                backend.scan_adjoint(gradient, &Vec::from_iter(values.iter().map(Arc::as_ref)), &scan, &rows)?;
            Ok(ids.iter().copied().zip(parts).collect())
        }))
    }

    fn gate(&self, gate: Node<B>, values: &Node<B>, activation: Activation, precision: Precision) -> Result<Node<B>> {
        let (backend, ids) = (self.backend, [gate.id, values.id]);
        let slopes = backend.gate_slopes(&gate.value, &values.value, activation)?;
        let output = backend.gate(Arc::unwrap_or_clone(gate.value), &values.value, activation, precision)?;
        Ok(self.node(output, move |gradient| {
            ids.into_iter().zip(&slopes).map(|(id, slopes)| Ok((id, backend.times(gradient, slopes)?))).collect()
        }))
    }

    fn multiply(&self, input: &Node<B>, weight: &Weight, factor: f32, precision: Precision) -> Result<Node<B>> {
        let (backend, weight) = (self.backend, weight.clone());
        let output = backend.multiply(&input.value, &weight, factor, precision)?;
        Ok(self.unary(input, output, move |gradient| backend.multiply(gradient, &weight, factor, F32)))
    }

    fn norm(&self, input: &Node<B>, norm: &Norm, precision: Precision) -> Result<Node<B>> {
        let (backend, norm, values) = (self.backend, norm.clone(), input.value.clone());
        Ok(self.unary(input, backend.norm(&values, &norm, precision)?, move |gradient| {
            ensure!(norm.bias.is_none(), "the backward pass has no layer norm");
            backend.norm_adjoint(gradient, &values, &norm)
        }))
    }

    fn linear(&self, input: &Node<B>, linear: &Linear, precision: Precision) -> Result<Node<B>> {
        let (backend, reversed) = (self.backend, linear.reversed());
        let output = backend.linear(&input.value, linear, precision)?;
        Ok(self.unary(input, output, move |gradient| backend.linear(gradient, &reversed, F32)))
    }

    fn linear_by_head(&self, input: &Node<B>, linears: &[Linear], precision: Precision) -> Result<Node<B>> {
        let (backend, reversed) = (self.backend, linears.iter().map(Linear::reversed).collect::<Vec<_>>());
        let output = backend.linear_by_head(&input.value, linears, precision)?;
        Ok(self.unary(input, output, move |gradient| backend.linear_by_head(gradient, &reversed, F32)))
    }

    fn rotate(
        &self,
        heads: &mut Node<B>,
        size: usize,
        rotations: &Node<B>,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()> {
        let (backend, rotations, mut rotated) = (self.backend, rotations.value.clone(), heads.copied());
        backend.rotate(&mut rotated, size, &rotations, pairing, precision)?;
        *heads =
            self.unary(heads, rotated, move |gradient| backend.rotate_adjoint(gradient, size, &rotations, pairing));
        Ok(())
    }

    fn columns(&self, tensor: &Node<B>, head_size: usize, columns: Range<usize>) -> Result<Node<B>> {
        let (backend, output) = (self.backend, self.backend.columns(&tensor.value, head_size, columns.clone())?);
        Ok(self.unary(tensor, output, move |gradient| backend.columns_adjoint(gradient, head_size, columns.clone())))
    }

    fn join(&self, first: &Node<B>, second: &Node<B>, heads: usize) -> Result<Node<B>> {
        let (backend, ids) = (self.backend, [first.id, second.id]);
        let output = backend.join(&first.value, &second.value, heads)?;
        let (split, size) = (B::width(&first.value) / heads, B::width(&output) / heads);
        Ok(self.node(output, move |gradient| {
            Ok(vec![
                (ids[0], backend.columns(gradient, size, 0..split)?),
                (ids[1], backend.columns(gradient, size, split..size)?),
            ])
        }))
    }

    fn clamp(&self, tensor: &mut Node<B>, limit: f32, precision: Precision) -> Result<()> {
        let (backend, input, mut clamped) = (self.backend, tensor.value.clone(), tensor.copied());
        backend.clamp(&mut clamped, limit, precision)?;
        *tensor = self.unary(tensor, clamped, move |gradient| backend.clamp_adjoint(gradient, &input, limit));
        Ok(())
    }

    fn add_scaled(&self, total: &mut Node<B>, addend: &Node<B>, multiplier: f32, precision: Precision) -> Result<()> {
        let (backend, ids, mut sum) = (self.backend, [total.id, addend.id], total.copied());
        backend.add_scaled(&mut sum, &addend.value, multiplier, precision)?;
        *total = self.node(sum, move |gradient| {
            Ok(vec![(ids[0], gradient.clone()), (ids[1], backend.scaled(gradient, multiplier)?)])
        });
        Ok(())
    }

    fn index(
        &self,
        queries_keys_weights: [&Node<B>; 3],
        indexer: &Indexer,
        (plan, ..): &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        self.backend.index(queries_keys_weights.map(|node| &*node.value), indexer, plan, caches)
    }

    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<Self::AttentionPlan> {
        Ok((self.backend.plan_attention(rows, window)?, rows.to_vec(), window))
    }

    fn attend(
        &self,
        inputs: [&Node<B>; 3],
        params: AttentionParams,
        (plan, rows, window): &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
        precision: Precision,
    ) -> Result<Node<B>> {
        let (backend, ids) = (self.backend, inputs.map(|node| node.id));
        let output = Arc::new(backend.attend(inputs.map(|node| &*node.value), params, plan, caches, precision)?);
        let trace = AttentionTrace {
            queries_keys_values: inputs.map(|node| node.value.clone()),
            output: output.clone(),
            heads: params.heads,
            sinks: params.sinks.cloned(),
            picks: params.picks.map(<[_]>::to_vec),
            rows: rows.clone(),
            window: *window,
        };
        Ok(self.node(output, move |gradient| {
            Ok(ids.into_iter().zip(backend.attention_adjoint(gradient, &trace)?).collect())
        }))
    }
}
