//! One model made of two checkpoints of it, such as a quantised one with the original's experts.

use std::mem::swap;

use anyhow::{Result, ensure};

use super::Checkpoint;
use crate::Operation;
use crate::architecture::{
    Architecture, Attention, Expert, FeedForward, Gating, Layer, Linear, Moe, Norm, Projections, Sparsity,
};
use crate::inventory::Weight;

impl Checkpoint {
    /// Takes these kinds of operation from `donor`, with their weights and settings. The identity stays.
    pub fn graft(mut self, donor: Self, kinds: &[Operation]) -> Result<Self> {
        let Self { architecture: mut theirs, tensors, .. } = donor;
        let ours = &mut self.architecture;
        let shape = |Architecture { info, .. }: &Architecture| {
            (info.layer_stages.clone(), [info.hidden_size, info.vocab_size, info.experts, info.top_k])
        };
        ensure!(shape(ours) == shape(&theirs), "the two checkpoints are of different shapes");

        theirs.shift(self.tensors.len());
        self.tensors.extend(tensors);
        ours.tensors.specs.append(&mut theirs.tensors.specs);
        let mut kinds = kinds.to_vec();
        kinds.sort_unstable();
        kinds.dedup();
        for kind in kinds {
            exchange_outside_layers(ours, &mut theirs, kind);
            ours.layers.iter_mut().zip(&mut theirs.layers).for_each(|(ours, theirs)| exchange(ours, theirs, kind));
        }
        Ok(self)
    }
}

macro_rules! swap_fields {
    ($ours:ident, $theirs:ident: $($field:ident),*) => {{ $(swap(&mut $ours.$field, &mut $theirs.$field);)* }};
}

fn exchange_outside_layers(ours: &mut Architecture, theirs: &mut Architecture, kind: Operation) {
    match kind {
        Operation::Residual => swap_fields!(ours, theirs: embedding, embedding_multiplier, residual_multiplier),
        Operation::Norms => swap_fields!(ours, theirs: final_norm),
        // How a head's values pair up depends on the order of the weights' rows.
        Operation::Attention => swap_fields!(ours, theirs: rope),
        Operation::Head => swap_fields!(ours, theirs: head, logits_divisor),
        Operation::Router | Operation::Experts => {}
    }
}

fn exchange(ours: &mut Layer, theirs: &mut Layer, kind: Operation) {
    match (kind, &mut ours.feed_forward, &mut theirs.feed_forward) {
        (Operation::Norms, ..) => swap_fields!(ours, theirs: attention_norm, moe_norm, output_norms),
        (Operation::Attention, ..) => swap_fields!(ours, theirs: attention),
        (Operation::Router, FeedForward::Moe(ours), FeedForward::Moe(theirs)) => {
            swap_fields!(ours, theirs: router, bias, rule);
        }
        (Operation::Experts, FeedForward::Moe(ours), FeedForward::Moe(theirs)) => {
            swap_fields!(ours, theirs: experts, shared, shared_gate);
        }
        (Operation::Experts, ours, theirs) => swap(ours, theirs),
        _ => {}
    }
}

/// Moves every reference to a tensor, for a list that now has `by` others in front.
trait Shift {
    fn shift(&mut self, by: usize);
}

impl Shift for Weight {
    fn shift(&mut self, by: usize) {
        self.tensor += by;
    }
}

impl<T: Shift> Shift for [T] {
    fn shift(&mut self, by: usize) {
        self.iter_mut().for_each(|part| part.shift(by));
    }
}

impl<T: Shift, const N: usize> Shift for [T; N] {
    fn shift(&mut self, by: usize) {
        self[..].shift(by);
    }
}

impl<T: Shift> Shift for Option<T> {
    fn shift(&mut self, by: usize) {
        self.as_mut_slice().shift(by);
    }
}

macro_rules! shift_fields {
    ($by:ident, $whole:ident: $($field:tt),*) => {{ $($whole.$field.shift($by);)* }};
}

macro_rules! shifts {
    ($($kind:ty: $($field:tt),*;)*) => {$(
        impl Shift for $kind {
            fn shift(&mut self, by: usize) {
                shift_fields!(by, self: $($field),*)
            }
        }
    )*};
}

shifts! {
    Linear: weight, bias;
    Norm: weight, bias;
    (Linear, Norm): 0, 1;
    Attention: projections, o_proj, sinks;
    Expert: gating, down;
    Moe: router, bias, experts, shared, shared_gate;
    Layer: attention_norm, attention, moe_norm, feed_forward, output_norms;
    Architecture: embedding, layers, final_norm, head;
}

impl Shift for Projections {
    fn shift(&mut self, by: usize) {
        match self {
            Self::Grouped(grouped) => shift_fields!(by, grouped: projections, norms),
            Self::Latent(latent) => {
                shift_fields!(by, latent: query_compression, q_proj, kv_proj, kv_norm, queries_in, values_out);
                if let Sparsity::Own(indexer) = &mut latent.sparsity {
                    shift_fields!(by, indexer: q_proj, k_proj, k_norm, head_weights);
                }
            }
        }
    }
}

impl Shift for Gating {
    fn shift(&mut self, by: usize) {
        match self {
            Self::Silu { gate, up } => [gate, up].into_iter().for_each(|linear| linear.shift(by)),
            Self::Clamped { both, .. } => both.shift(by),
        }
    }
}

impl Shift for FeedForward {
    fn shift(&mut self, by: usize) {
        match self {
            Self::Dense(mlp) => mlp.shift(by),
            Self::Moe(moe) => moe.shift(by),
        }
    }
}
