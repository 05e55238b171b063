//! Attention: grouped-query attention, and MLA with its indexer.

use super::{Linear, Norm};
use crate::inventory::Weight;
use crate::rope::Pairing;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub key_values: usize,
    /// The width of a query head and of a key head.
    pub size: usize,
    pub value_size: usize,
    /// Whether each value is the start of its key, as in MLA, so that a cache need not hold it apart.
    pub values_in_keys: bool,
    /// This factor multiplies each query-key product.
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub projections: Projections,
    pub o_proj: Linear,
    /// The heads as the KV cache holds them. MLA has a single wide key head.
    pub heads: Heads,
    /// The attention sinks: for each head, a score that takes part in the softmax but has no value vector.
    pub sinks: Option<Weight>,
    /// The size of the sliding window, which includes the token's own position.
    pub window: Option<usize>,
}

impl Attention {
    pub fn indexer(&self) -> Option<&Indexer> {
        let Projections::Latent(Latent { sparsity: Sparsity::Own(indexer), .. }) = &self.projections else {
            return None;
        };
        Some(indexer)
    }

    pub(super) fn parts(&self) -> Vec<&Linear> {
        let mut parts = vec![&self.o_proj];
        match &self.projections {
            Projections::Grouped(grouped) => parts.extend(grouped.projections()),
            Projections::Latent(latent) => {
                parts.extend(
                    latent
                        .query_compression
                        .iter()
                        .map(|compression| &compression.projection)
                        .chain([&latent.q_proj, &latent.kv_proj]),
                );
                parts.extend(latent.queries_in.iter().chain(&latent.values_out));
            }
        }
        // Where the keys' projection makes the values too, it counts once.
        parts.dedup_by_key(|part| (part.weight.tensor, part.weight.rows.clone()));
        parts
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Projections {
    Grouped(Grouped),
    Latent(Latent),
}

#[derive(Clone, Debug)]
pub(crate) struct Grouped {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub norms: Option<QkNorms>,
    /// The values pass this norm.
    pub value_norm: Option<Norm>,
    /// Whether each head's query is followed by as many gates, whose sigmoids weigh the head's output.
    pub gates_output: bool,
    /// Queries, keys and values are clamped to within this much of 0, after the norms.
    pub clip: Option<f32>,
    /// An index into [`Architecture::ropes`](super::Architecture::ropes), if the layer rotates.
    pub rope: Option<usize>,
}

impl Grouped {
    pub fn projections(&self) -> [&Linear; 3] {
        [&self.q_proj, &self.k_proj, &self.v_proj]
    }
}

/// The norms that queries and keys pass before their rotation.
#[derive(Clone, Debug)]
pub(crate) struct QkNorms {
    pub query: Norm,
    pub key: Norm,
}

/// MLA's low-rank query projection, from whose output all heads' queries are made.
#[derive(Clone, Debug)]
pub(crate) struct QueryCompression {
    pub projection: Linear,
    pub norm: Norm,
}

/// Multi-head latent attention (MLA). All heads' keys and values are made from one short latent vector, and from one
/// RoPE part that the keys share.
#[derive(Clone, Debug)]
pub(crate) struct Latent {
    pub query_compression: Option<QueryCompression>,
    /// The query projection, which gives each head's plain (NoPE) part and then its RoPE part.
    pub q_proj: Linear,
    /// The key-value projection, which gives the latent vector and then the RoPE part.
    pub kv_proj: Linear,
    pub kv_norm: Norm,
    /// Each head's projection from its query's plain part into the latent space.
    pub queries_in: Vec<Linear>,
    /// Each head's projection from the latent space to its value.
    pub values_out: Vec<Linear>,
    pub plain_size: usize,
    pub rotated_size: usize,
    pub rank: usize,
    pub sparsity: Sparsity,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Sparsity {
    None,
    Own(Indexer),
    /// The layer attends to the positions that the last indexer below it selected.
    Shared,
}

/// The indexer of sparse attention. It scores a position as the sum over heads of `weight * relu(query . key)`, and a
/// token attends only to its `top_k` best positions.
#[derive(Clone, Debug)]
pub(crate) struct Indexer {
    /// This projection reads the compressed query.
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub k_norm: Norm,
    pub head_weights: Linear,
    pub heads: Heads,
    pub top_k: usize,
    /// The indexer rotates by the attention's angles, but may pair its values differently.
    pub pairing: Pairing,
}
