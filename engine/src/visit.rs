//! The one walk over every weight of an architecture.
//!
//! Each implementation names all fields of its type, so a new field does not compile until it is placed here.

use crate::architecture::{
    Adapter, Adapters, Architecture, Attention, Block, Experts, Gating, Grouped, Indexer, Latent, Layer, Linear, Mlp,
    Moe, Norm, Operator, Projections, QkNorms, QueryCompression, Recurrent, Scan, Sparsity, Stack, Update,
};
use crate::inventory::Weight;
use crate::rope::Rope;

pub(crate) trait VisitWeights {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight));
}

impl VisitWeights for Weight {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        visit(self);
    }
}

impl<T: VisitWeights> VisitWeights for [T] {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        self.iter_mut().for_each(|part| part.visit_weights(visit));
    }
}

impl<T: VisitWeights> VisitWeights for Option<T> {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        self.as_mut_slice().visit_weights(visit);
    }
}

/// For each struct, the fields that hold weights come before the semicolon, and the others after it.
macro_rules! visit_fields {
    ($($kind:ident $(<$part:ident>)? { $($weighted:ident),*; $($other:ident),* })*) => {$(
        impl$(<$part: VisitWeights>)? VisitWeights for $kind$(<$part>)? {
            fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
                let Self { $($weighted,)* $($other: _,)* } = self;
                $($weighted.visit_weights(visit);)*
            }
        }
    )*};
}

visit_fields! {
    Linear { weight, bias; transposed }
    Norm { weight, bias; size, is_zero_centred, epsilon }
    QkNorms { query, key; }
    Grouped { q_proj, k_proj, v_proj, norms, value_norm; gates_output, clip, rope }
    QueryCompression { projection, norm; }
    Latent {
        query_compression, q_proj, kv_proj, kv_norm, queries_in, values_out, sparsity; plain_size, rotated_size, rank
    }
    Indexer { q_proj, k_proj, k_norm, head_weights; heads, top_k, pairing }
    Attention { projections, o_proj, sinks; heads, window }
    Scan { convolution, convolution_bias, a_log, dt_bias, update; inputs, shape, holds_rates, head_order }
    Recurrent { in_projections, scan, norm, out_proj; gate, gates_before_norm }
    Mlp<P> { gating, down; }
    Experts { stacks; }
    Adapters { before, after; }
    Moe { router, bias, expert_scales, experts, shared, shared_gate, before_router, around_experts, around_shared; rule }
    Block { norm, operator, post_norm; }
    Layer { blocks, scale; }
    Architecture {
        embedding, ropes, layers, final_norm, head;
        info, tensors, embedding_multiplier, residual_multiplier, logits_divisor, logits_cap
    }
}

impl VisitWeights for Rope {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        self.divisors.visit_weights(visit);
    }
}

impl VisitWeights for Projections {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Grouped(grouped) => grouped.visit_weights(visit),
            Self::Latent(latent) => latent.visit_weights(visit),
        }
    }
}

impl VisitWeights for Sparsity {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Own(indexer) => indexer.visit_weights(visit),
            Self::None | Self::Shared => {}
        }
    }
}

impl<P: VisitWeights> VisitWeights for Gating<P> {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::SquaredRelu { up } => up.visit_weights(visit),
            Self::Gated { gate, up, activation: _ } | Self::ClampedApart { gate, up, alpha: _, limit: _ } => {
                [gate, up].into_iter().for_each(|part| part.visit_weights(visit))
            }
            Self::Clamped { both, alpha: _, limit: _ } => both.visit_weights(visit),
        }
    }
}

impl VisitWeights for Update {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Mamba { skip, step_limits: _ } => skip.visit_weights(visit),
            Self::Delta => {}
        }
    }
}

impl VisitWeights for Adapter {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Scale { weight, factor: _ } => weight.visit_weights(visit),
            Self::Norm(norm) => norm.visit_weights(visit),
            Self::Linear(linear) => linear.visit_weights(visit),
        }
    }
}

impl VisitWeights for Stack {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Strided { first, stride: _ } => first.visit_weights(visit),
            Self::Separate(each) => each.visit_weights(visit),
        }
    }
}

impl VisitWeights for Operator {
    fn visit_weights(&mut self, visit: &mut dyn FnMut(&mut Weight)) {
        match self {
            Self::Attention(attention) => attention.visit_weights(visit),
            Self::Recurrent(recurrent) => recurrent.visit_weights(visit),
            Self::Dense(mlp) => mlp.visit_weights(visit),
            Self::Moe(moe) => moe.visit_weights(visit),
        }
    }
}
