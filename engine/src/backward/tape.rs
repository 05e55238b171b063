//! A backend that computes on the CPU and records each operation's adjoint. The one forward pass runs a layer on it,
//! and the record is then played backwards. So a family needs no backward code of its own.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::experts::{RoutedTrace, weighted};
use crate::Precision::F32;
use crate::architecture::{Activation, Experts, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::backend::{AttentionParams, Backend, CacheSlot, Retention};
use crate::cpu::{AttentionTrace, Cpu, ScanTrace, add, each_row, scale, sigmoid};
use crate::inventory::Weight;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, Matrix, Precision, Routing, Stage, Variable};

/// A tensor, with its place on the tape.
pub(super) struct Node {
    id: usize,
    value: Arc<Matrix>,
}

/// An adjoint takes its node's gradient, and returns its part of the gradient of each input node.
type Adjoint<'a> = Box<dyn Fn(&Matrix) -> Result<Vec<(usize, Matrix)>> + Send + 'a>;

#[derive(Default)]
struct Record<'a> {
    /// The adjoint of each node. The first node is the layer's input.
    adjoints: Vec<Adjoint<'a>>,
    names: Vec<(Variable, usize)>,
}

pub(super) struct Tape<'a> {
    cpu: &'a Cpu,
    /// The routing that the layer had in the forward pass, with the probes' edits.
    routing: Option<&'a Routing>,
    record: Mutex<Record<'a>>,
}

impl<'a> Tape<'a> {
    pub fn new(cpu: &'a Cpu, routing: Option<&'a Routing>) -> Self {
        Self { cpu, routing, record: Mutex::default() }
    }

    fn record(&self) -> MutexGuard<'_, Record<'a>> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn node(
        &self,
        value: impl Into<Arc<Matrix>>,
        adjoint: impl Fn(&Matrix) -> Result<Vec<(usize, Matrix)>> + Send + 'a,
    ) -> Node {
        let mut record = self.record();
        record.adjoints.push(Box::new(adjoint));
        Node { id: record.adjoints.len() - 1, value: value.into() }
    }

    /// Records an operation with one input.
    fn unary(&self, input: &Node, value: Matrix, adjoint: impl Fn(&Matrix) -> Result<Matrix> + Send + 'a) -> Node {
        let id = input.id;
        self.node(value, move |gradient| Ok(vec![(id, adjoint(gradient)?)]))
    }

    fn id_of(&self, variable: Variable) -> Result<usize> {
        let found = self.record().names.iter().find(|(name, _)| *name == variable).map(|&(_, id)| id);
        found.with_context(|| format!("the layer has no {variable:?}"))
    }

    /// Turns the gradient of the layer's output into that of its input. `visit` sees that of each variable on the way.
    pub fn play_back(&self, output: Matrix, mut visit: impl FnMut(Variable, &Matrix) -> Result<()>) -> Result<Matrix> {
        let (last, record) = (self.id_of(Variable::Stage(Stage::ResidOut))?, self.record());
        let mut gradients: Vec<Option<Matrix>> = vec![None; record.adjoints.len()];
        gradients[last] = Some(output);
        for (id, adjoint) in record.adjoints.iter().enumerate().skip(1).rev() {
            // A node has no gradient if only a choice depends on it, as with an indexer's.
            let Some(gradient) = gradients[id].take() else { continue };
            record.names.iter().filter(|&&(_, named)| named == id).try_for_each(|&(name, _)| visit(name, &gradient))?;
            for (input, part) in adjoint(&gradient)? {
                match &mut gradients[input] {
                    Some(total) => each_row(total, F32, |index, row| add(row, part.row(index))),
                    empty => *empty = Some(part),
                }
            }
        }
        gradients.swap_remove(0).context("the layer's output does not depend on its input")
    }
}

/// Copies a gradient and changes each of its rows. `change` also gets the index of the row among `rows` activations.
fn changed(gradient: &Matrix, rows: usize, change: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
    let mut result = Matrix::unfilled(gradient.row_count(), gradient.width());
    each_row(&mut result, F32, |index, row| {
        row.copy_from_slice(gradient.row(index));
        change(index % rows, row);
    });
    result
}

const OUTSIDE_LAYERS: &str = "the tape records only layers, which no hook sees";

impl<'a> Backend for Tape<'a> {
    type Tensor = Node;
    type Cache = <Cpu as Backend>::Cache;
    type AttentionPlan = <Cpu as Backend>::AttentionPlan;
    /// The experts' outputs are summed at once, since no hook sees them.
    type Mixture = Node;

    fn spare_bytes(&self) -> Option<usize> {
        self.cpu.spare_bytes()
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        self.cpu.cache_bytes(heads, positions)
    }

    fn fork(&self, cache: &Self::Cache, positions: usize) -> Result<Self::Cache> {
        self.cpu.fork(cache, positions)
    }

    fn upload(&self, matrix: Matrix) -> Result<Node> {
        Ok(self.node(matrix, |_| Ok(Vec::new())))
    }

    fn download(&self, tensor: Node) -> Result<Matrix> {
        Ok(Arc::unwrap_or_clone(tensor.value))
    }

    fn lend(&self, _: &mut Node, _: Access, _: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn select_rows(&self, _: &Node, _: &[usize]) -> Result<Node> {
        bail!(OUTSIDE_LAYERS)
    }

    fn embed(&self, _: &Weight, _: &[u32], _: f32, _: Precision) -> Result<Node> {
        bail!(OUTSIDE_LAYERS)
    }

    fn divide(&self, _: &mut Node, _: f32, _: Precision) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn soft_cap(&self, _: &mut Node, _: f32, _: Precision) -> Result<()> {
        bail!(OUTSIDE_LAYERS)
    }

    fn contribution<'m>(&self, _: &'m mut Node, _: usize) -> Result<&'m mut Node> {
        bail!(OUTSIDE_LAYERS)
    }

    fn name(&self, tensor: &Node, stage: Stage) {
        self.record().names.push((Variable::Stage(stage), tensor.id));
    }

    fn route(&self, logits: Node, _: impl FnOnce(Matrix) -> Result<Routing>) -> Result<Routing> {
        let routing = self.routing.context("the layer's routing was not kept")?;
        ensure!(
            routing.scores().logits.values() == logits.value.values() && routing.follows_rule(),
            "a probe has rewritten router logits or routing weights, and the backward pass cannot differentiate that"
        );
        self.name(&logits, Stage::Router);
        let rows = logits.value.row_count();
        let gates = self.unary(&logits, Matrix::default(), move |gates| {
            let mut logits = Matrix::unfilled(gates.row_count(), gates.width());
            each_row(&mut logits, F32, |index, row| routing.pull_back(index % rows, gates.row(index), row));
            Ok(logits)
        });
        self.record().names.push((Variable::Gates, gates.id));
        Ok(routing.clone())
    }

    fn experts(&self, input: &Node, experts: &Experts, _: &[ExpertGroup], _: Precision) -> Result<Node> {
        let (cpu, input_id, gates) = (self.cpu, input.id, self.id_of(Variable::Gates)?);
        let (trace, output) =
            RoutedTrace::run(cpu, &input.value, experts, self.routing.context("there is no routing")?)?;
        Ok(self.node(output, move |gradient| {
            Ok(vec![(input_id, trace.by_input(cpu, gradient)?), (gates, trace.by_gates(cpu, gradient))])
        }))
    }

    fn accumulate(&self, _: &Node, _: &[ExpertGroup], mixture: Node, _: Precision) -> Result<Node> {
        Ok(mixture)
    }

    fn mlp(&self, input: &Node, mlp: &Mlp, gate: Option<&Node>, _: Precision) -> Result<Node> {
        let (cpu, rows, input_id, gate_id) = (self.cpu, input.value.row_count(), input.id, gate.map(|gate| gate.id));
        let trace = cpu.trace_mlp(&input.value.rows().collect::<Vec<_>>(), mlp.clone());
        let weights = gate.map_or(vec![1.0; rows], |gate| gate.value.values().iter().copied().map(sigmoid).collect());
        Ok(self.node(weighted(&trace.output, &weights), move |gradient| {
            let mut parts = vec![(input_id, cpu.mlp_adjoint(&gradient.rows().collect::<Vec<_>>(), &trace, &weights))];
            if let Some(gate_id) = gate_id {
                let mut by_gate = Matrix::unfilled(gradient.row_count(), 1);
                each_row(&mut by_gate, F32, |index, row| {
                    let weight = weights[index % rows];
                    row[0] = cpu.dot(gradient.row(index), trace.output.row(index % rows)) * weight * (1.0 - weight);
                });
                parts.push((gate_id, by_gate));
            }
            Ok(parts)
        }))
    }

    fn scan(
        &self,
        projected: &[&Node],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: &mut [(&mut Self::Cache, Retention)],
        precision: Precision,
    ) -> Result<Node> {
        let (ids, values): (Vec<usize>, Vec<&Matrix>) = projected.iter().map(|node| (node.id, &*node.value)).unzip();
        let (cpu, trace) = (self.cpu, ScanTrace::new(scan, &values, rows));
        Ok(self.node(cpu.scan(&values, scan, rows, caches, precision)?, move |gradient| {
            Ok(ids.iter().copied().zip(cpu.scan_adjoint(gradient, &trace)).collect())
        }))
    }

    fn gate(&self, gate: Node, values: &Node, activation: Activation, precision: Precision) -> Result<Node> {
        let (ids, slopes) = ([gate.id, values.id], self.cpu.gate_slopes(&gate.value, &values.value, activation));
        let output = self.cpu.gate(self.download(gate)?, &values.value, activation, precision)?;
        Ok(self.node(output, move |gradient| {
            let through = |slopes: &Matrix| {
                changed(gradient, slopes.row_count(), |index, row| {
                    row.iter_mut().zip(slopes.row(index)).for_each(|(gradient, slope)| *gradient *= slope);
                })
            };
            Ok(ids.into_iter().zip(slopes.iter().map(through)).collect())
        }))
    }

    fn multiply(&self, input: &Node, weight: &Weight, factor: f32, precision: Precision) -> Result<Node> {
        let (cpu, weight) = (self.cpu, weight.clone());
        let output = cpu.multiply(&input.value, &weight, factor, precision)?;
        Ok(self.unary(input, output, move |gradient| cpu.multiply(gradient, &weight, factor, F32)))
    }

    fn norm(&self, input: &Node, norm: &Norm, precision: Precision) -> Result<Node> {
        let (cpu, norm, values) = (self.cpu, norm.clone(), input.value.clone());
        Ok(self.unary(input, cpu.norm(&values, &norm, precision)?, move |gradient| {
            ensure!(norm.bias.is_none(), "the backward pass has no layer norm");
            Ok(cpu.norm_adjoint(gradient, &values, &norm))
        }))
    }

    fn linear(&self, input: &Node, linear: &Linear, precision: Precision) -> Result<Node> {
        let (cpu, linear) = (self.cpu, linear.clone());
        let output = cpu.linear(&input.value, &linear, precision)?;
        Ok(self.unary(input, output, move |gradient| Ok(cpu.linear_adjoint(gradient, &linear))))
    }

    fn linear_by_head(&self, input: &Node, linears: &[Linear], precision: Precision) -> Result<Node> {
        let (cpu, reversed) = (self.cpu, linears.iter().map(Linear::reversed).collect::<Vec<_>>());
        let output = cpu.linear_by_head(&input.value, linears, precision)?;
        Ok(self.unary(input, output, move |gradient| cpu.linear_by_head(gradient, &reversed, F32)))
    }

    fn rotate(
        &self,
        heads: &mut Node,
        size: usize,
        rotations: &Node,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()> {
        let (cpu, rotations, mut rotated) = (self.cpu, rotations.value.clone(), Matrix::clone(&heads.value));
        cpu.rotate(&mut rotated, size, &rotations, pairing, precision)?;
        *heads = self.unary(heads, rotated, move |gradient| {
            let rows = (0..gradient.row_count()).map(|index| rotations.row(index % rotations.row_count()));
            let (mut backwards, mut gradient) = (Matrix::from_rows(rotations.width(), rows), gradient.clone());
            backwards.rows_mut().for_each(|row| scale(&mut row[rotations.width() / 2..], -1.0));
            cpu.rotate(&mut gradient, size, &backwards, pairing, F32).map(|()| gradient)
        });
        Ok(())
    }

    fn columns(&self, tensor: &Node, head_size: usize, columns: Range<usize>) -> Result<Node> {
        let (width, output) = (tensor.value.width(), self.cpu.columns(&tensor.value, head_size, columns.clone())?);
        Ok(self.unary(tensor, output, move |gradient| {
            let mut whole = Matrix::zeros(gradient.row_count(), width);
            each_row(&mut whole, F32, |index, row| {
                for (head, part) in row.chunks_mut(head_size).zip(gradient.row(index).chunks(columns.len())) {
                    head[columns.clone()].copy_from_slice(part);
                }
            });
            Ok(whole)
        }))
    }

    fn join(&self, first: &Node, second: &Node, heads: usize) -> Result<Node> {
        let (cpu, ids, output) = (self.cpu, [first.id, second.id], self.cpu.join(&first.value, &second.value, heads)?);
        let (split, size) = (first.value.width() / heads, output.width() / heads);
        Ok(self.node(output, move |gradient| {
            Ok(vec![
                (ids[0], cpu.columns(gradient, size, 0..split)?),
                (ids[1], cpu.columns(gradient, size, split..size)?),
            ])
        }))
    }

    fn clamp(&self, tensor: &mut Node, limit: f32, precision: Precision) -> Result<()> {
        let (input, mut clamped) = (tensor.value.clone(), Matrix::clone(&tensor.value));
        self.cpu.clamp(&mut clamped, limit, precision)?;
        *tensor = self.unary(tensor, clamped, move |gradient| {
            Ok(changed(gradient, input.row_count(), |index, row| {
                row.iter_mut()
                    .zip(input.row(index))
                    .filter(|(_, input)| input.abs() > limit)
                    .for_each(|(to, _)| *to = 0.0)
            }))
        });
        Ok(())
    }

    fn add_scaled(&self, total: &mut Node, addend: &Node, multiplier: f32, precision: Precision) -> Result<()> {
        let (ids, mut sum) = ([total.id, addend.id], Matrix::clone(&total.value));
        self.cpu.add_scaled(&mut sum, &addend.value, multiplier, precision)?;
        *total = self.node(sum, move |gradient| {
            Ok(vec![(ids[0], gradient.clone()), (ids[1], changed(gradient, 1, |_, row| scale(row, multiplier)))])
        });
        Ok(())
    }

    fn index(
        &self,
        queries_keys_weights: [&Node; 3],
        indexer: &Indexer,
        plan: &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        self.cpu.index(queries_keys_weights.map(|node| &*node.value), indexer, plan, caches)
    }

    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<Self::AttentionPlan> {
        self.cpu.plan_attention(rows, window)
    }

    fn attend(
        &self,
        inputs: [&Node; 3],
        params: AttentionParams,
        plan: &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
        precision: Precision,
    ) -> Result<Node> {
        let (cpu, ids, (rows, window)) = (self.cpu, inputs.map(|node| node.id), plan.clone());
        let output = Arc::new(cpu.attend(inputs.map(|node| &*node.value), params, plan, caches, precision)?);
        let trace = AttentionTrace {
            queries_keys_values: inputs.map(|node| node.value.clone()),
            output: output.clone(),
            heads: params.heads,
            sinks: params.sinks.cloned(),
            picks: params.picks.map(<[_]>::to_vec),
            rows,
            window,
        };
        Ok(self
            .node(output, move |gradient| Ok(ids.into_iter().zip(cpu.attention_adjoint(gradient, &trace)).collect())))
    }
}
