//! The forms in which llama.cpp's converter stores some tensors. Each function makes a description read one form as it
//! is, so that the weights stay in the mapped file.

use super::metadata::Metadata;
use crate::architecture::{
    Architecture, Attention, Columns, Gating, HeadOrder, Linear, Mlp, Moe, Operator, Projections, Recurrent, ScanShape,
    Update,
};
use crate::inventory::{Inventory, Role, TensorSpec, Weight};
use crate::rope::Pairing;

/// The tensor with a divisor for each of RoPE's frequencies.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Calls `change` with each operator and the index of its layer.
fn each_operator(architecture: &mut Architecture, mut change: impl FnMut(&mut Inventory, usize, &mut Operator)) {
    for (index, layer) in architecture.layers.iter_mut().enumerate() {
        layer.blocks.iter_mut().for_each(|block| change(&mut architecture.tensors, index, &mut block.operator));
    }
}

impl Inventory {
    /// Gives the tensor of `weight` another shape, and returns all its rows.
    fn reshape(&mut self, weight: &Weight, shape: &[usize]) -> Weight {
        self.specs[weight.tensor].shape = shape.to_vec();
        self.whole(weight.tensor)
    }

    /// Replaces the tensor of `weight` by two of the same layer, each with its module's name and its shape.
    fn split(&mut self, weight: &Weight, layer: usize, parts: [(&str, &[usize]); 2]) -> [Weight; 2] {
        let [first, second] = parts.map(|(module, shape)| TensorSpec {
            names: vec![format!("blk.{layer}.{module}.weight")],
            shape: shape.to_vec(),
            role: Role::Common,
        });
        self.specs[weight.tensor] = first;
        self.specs.push(second);
        [weight.tensor, self.specs.len() - 1].map(|tensor| self.whole(tensor))
    }
}

fn divide_rope(architecture: &mut Architecture, index: usize) {
    let rope = &mut architecture.ropes[index];
    rope.divisors = Some(architecture.tensors.add(vec![ROPE_DIVISORS.into()], &[rope.pairs()], Role::Common));
}

/// The query and key weights are permuted so that RoPE's pairs are neighbours, and Llama 3's scaling is a tensor.
pub(super) fn rope_of_llama(architecture: &mut Architecture, file: &Metadata) {
    architecture.ropes[0].pairing = Pairing::Neighbours;
    if file.has(ROPE_DIVISORS) {
        divide_rope(architecture, 0);
    }
}

/// Gemma 4's proportional RoPE is a tensor too. Its full layers share one RoPE, and the last layer is one of them.
pub(super) fn rope_divisors_in_full_layers(architecture: &mut Architecture, _: &Metadata) {
    let last = architecture.layers.last().and_then(|layer| layer.attention());
    if let Some(Attention { projections: Projections::Grouped(grouped), .. }) = last
        && let Some(index) = grouped.rope
    {
        divide_rope(architecture, index);
    }
}

/// MLA's `kv_b_proj` is split into the part for keys, which is transposed, and the part for values. Older files have it
/// whole.
pub(super) fn split_latent_expansion(architecture: &mut Architecture, file: &Metadata) {
    if !file.has_in_a_layer("attn_k_b.weight") {
        return;
    }
    each_operator(architecture, |tensors, layer, operator| {
        let Operator::Attention(Attention { projections: Projections::Latent(latent), .. }) = operator else { return };
        let (heads, rank, first) = (latent.values_out.len(), latent.rank, &latent.values_out[0].weight);
        let value_size = first.rows.len();
        let parts = [("attn_k_b", &[heads, rank, latent.plain_size][..]), ("attn_v_b", &[heads, value_size, rank])];
        let [keys, values] = tensors.split(first, layer, parts);
        let by_head = |all: Weight, rows| (0..heads).map(|head| all.slice(head * rows, rows).into()).collect();
        (latent.queries_in, latent.values_out) = (by_head(keys, rank), by_head(values, value_size));
    });
}

/// Granite 4's shared expert has its gate and its up projection in two tensors.
pub(super) fn split_shared_expert(architecture: &mut Architecture, _: &Metadata) {
    let hidden = architecture.info.hidden_size;
    each_operator(architecture, |tensors, layer, operator| {
        if let Operator::Moe(Moe { shared: Some(Mlp { gating: Gating::Gated { gate, up, .. }, .. }), .. }) = operator {
            let shape = &[gate.weight.rows.len(), hidden][..];
            [gate.weight, up.weight] =
                tensors.split(&gate.weight, layer, [("ffn_gate_shexp", shape), ("ffn_up_shexp", shape)]);
        }
    });
}

/// A scan's `A_log` is stored as `-exp(A_log)`, and its small tensors have other shapes.
pub(super) fn scan_weights(architecture: &mut Architecture, _: &Metadata) {
    each_operator(architecture, |tensors, _, operator| {
        let Operator::Recurrent(Recurrent { scan, norm, .. }) = operator else { return };
        let ScanShape { heads, groups, taps, .. } = scan.shape;
        scan.holds_rates = true;
        scan.convolution = tensors.reshape(&scan.convolution, &[scan.shape.channels(), taps]);
        if let Update::Mamba { skip, .. } = &mut scan.update {
            (*skip, scan.a_log) = (tensors.reshape(skip, &[heads, 1]), tensors.reshape(&scan.a_log, &[heads, 1]));
            norm.weight = norm.weight.as_ref().map(|weight| tensors.reshape(weight, &[groups, norm.size]));
        }
    });
}

/// The norms that multiply by `1 + weight` have that sum as their weight.
pub(super) fn norms_plus_one(architecture: &mut Architecture, _: &Metadata) {
    architecture.final_norm.is_zero_centred = false;
    for block in architecture.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
        block.norm.is_zero_centred = false;
        if let Operator::Attention(Attention { projections: Projections::Grouped(grouped), .. }) = &mut block.operator
            && let Some(norms) = &mut grouped.norms
        {
            (norms.query.is_zero_centred, norms.key.is_zero_centred) = (false, false);
        }
    }
}

/// Qwen3-Next's `in_proj_qkvz` is split into the convolution's channels and the gate. Older files have it whole.
pub(super) fn split_delta_net_input(architecture: &mut Architecture, file: &Metadata) {
    if file.has_in_a_layer("ssm_in.weight") {
        return;
    }
    let hidden = architecture.info.hidden_size;
    each_operator(architecture, |tensors, layer, operator| {
        let Operator::Recurrent(Recurrent { in_projections, scan, gate, .. }) = operator else { return };
        let (channels, gates) = (scan.shape.channels(), scan.shape.value_width());
        let (whole, parts) =
            (gate.projection, [("attn_qkv", &[channels, hidden][..]), ("attn_gate", &[gates, hidden])]);
        let [for_channels, for_gates] = tensors.split(&in_projections[whole].weight, layer, parts).map(Linear::from);
        in_projections[whole] = for_channels;
        scan.inputs.retain(|columns| columns.projection != whole);
        scan.inputs.splice(..0, Columns::split(whole, [channels]));
        [*gate] = Columns::split(in_projections.len(), [gates]);
        in_projections.push(for_gates);
    });
}

/// Qwen3.5's value heads are reordered in all tensors of DeltaNet.
pub(super) fn alternating_value_heads(architecture: &mut Architecture, _: &Metadata) {
    each_operator(architecture, |_, _, operator| {
        if let Operator::Recurrent(mixer) = operator {
            mixer.scan.head_order = HeadOrder::Alternating;
        }
    });
}
