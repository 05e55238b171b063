//! The coarse operations that the forward pass is written against.

use std::ops::Range;

use anyhow::Result;

use crate::architecture::{Activation, Experts, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::batch::Selection;
use crate::inventory::Weight;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, DeviceMatrix, Matrix, Precision, Routing, Stage};

/// What a backend has asked of its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub launches: usize,
    /// The copies to the host, which are the only requests that wait for the device.
    pub downloads: usize,
    pub bytes_to_device: usize,
    pub bytes_to_host: usize,
}

/// The KV cache that one row of a batch attends to, and the row's position in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheSlot {
    /// An index into the caches that come with the call.
    pub cache: usize,
    /// The row sees this many cached positions, and then itself.
    pub position: usize,
    /// Whether the row's key and value are appended to the cache.
    pub stored: bool,
}

impl CacheSlot {
    pub fn first_seen(&self, window: Option<usize>) -> usize {
        window.map_or(0, |window| (self.position + 1).saturating_sub(window))
    }
}

/// What one of a batch's caches must still hold after a layer has run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Retention {
    /// Whether recurrent layers must be able to return to any earlier position, as attention always can.
    pub keeps_history: bool,
    /// Whether no later batch needs the cache.
    pub closes: bool,
}

/// The parameters of one layer's attention.
#[derive(Clone, Copy)]
pub(crate) struct AttentionParams<'a> {
    pub heads: Heads,
    pub sinks: Option<&'a Weight>,
    /// The positions that each row may see, if an indexer limits them.
    pub picks: Option<&'a [Selection]>,
}

/// The caches of one layer of one sequence.
#[derive(Clone, Default)]
pub(crate) struct LayerCaches<Cache> {
    /// The keys and values of attention, or the state of a recurrent mixer.
    pub mixer: Cache,
    /// The indexer's keys. This cache stays empty unless the layer has an indexer.
    pub indexer: Cache,
}

/// A device with a checkpoint's tensors on it, which [`Weight`]s point into.
///
/// Its methods run in a thread pool. Each operation rounds its output to the `precision` that it is given.
pub(crate) trait Backend: Send + Sync {
    /// Whether it has the products of [`Precision::Int8`].
    const HAS_INT8: bool = false;

    /// Activations: one row for each row of a batch.
    type Tensor: Send;
    /// The KV cache or the recurrent state of one layer of one sequence. Cloning it should be cheap.
    type Cache: Clone + Default + Send + 'static;
    /// Where the rows of a batch attend, prepared once for all layers.
    type AttentionPlan;
    /// The weighted outputs of a layer's experts.
    type Mixture;

    /// Starts the device work that is still queued. It is called after a batch, on the thread that ran the batch.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// The memory that is free for caches now that the weights are loaded, if the system says.
    fn spare_bytes(&self) -> Option<usize>;

    /// The memory that one layer's KV cache takes for this many positions.
    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize;

    /// Returns an independent cache that begins with the first `positions` of `cache`.
    fn fork(&self, cache: &Self::Cache, positions: usize) -> Result<Self::Cache>;

    fn upload(&self, matrix: Matrix) -> Result<Self::Tensor>;

    fn download(&self, tensor: Self::Tensor) -> Result<Matrix>;

    /// Hands a tensor out of the forward pass, without moving it off the device.
    fn keep(&self, tensor: Self::Tensor) -> DeviceMatrix;

    fn restore(&self, matrix: DeviceMatrix) -> Result<Self::Tensor>;

    /// Returns the first row that holds NaN or infinity.
    fn first_non_finite_row(&self, tensor: &Self::Tensor) -> Result<Option<usize>>;

    /// Shows `tensor` to `visit` in host memory. Changes need only be kept for [`Access::Write`].
    fn lend(
        &self,
        tensor: &mut Self::Tensor,
        access: Access,
        visit: impl FnOnce(&mut Matrix) -> Result<()>,
    ) -> Result<()>;

    /// Marks a tensor as a stage, for a backend that records what it computes.
    fn name(&self, _tensor: &Self::Tensor, _stage: Stage) {}

    /// Turns router logits into a routing, which `choose` does on the host.
    fn route(&self, logits: Self::Tensor, choose: impl FnOnce(Matrix) -> Result<Routing>) -> Result<Routing> {
        choose(self.download(logits)?)
    }

    fn select_rows(&self, tensor: &Self::Tensor, rows: &[usize]) -> Result<Self::Tensor>;

    fn embed(&self, table: &Weight, tokens: &[u32], multiplier: f32, precision: Precision) -> Result<Self::Tensor>;

    fn norm(&self, input: &Self::Tensor, norm: &Norm, precision: Precision) -> Result<Self::Tensor>;

    fn linear(&self, input: &Self::Tensor, linear: &Linear, precision: Precision) -> Result<Self::Tensor>;

    /// Applies three projections to one input, which a backend may fuse.
    fn linears(&self, input: &Self::Tensor, linears: [&Linear; 3], precision: Precision) -> Result<[Self::Tensor; 3]> {
        let [first, second, third] = linears.map(|linear| self.linear(input, linear, precision));
        Ok([first?, second?, third?])
    }

    /// Applies RoPE to the start of each head, and leaves the rest unchanged. A row of `rotations` holds a cosine for
    /// each pair, and then the sines.
    fn rotate(
        &self,
        heads: &mut Self::Tensor,
        head_size: usize,
        rotations: &Self::Tensor,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()>;

    /// Splits each row into equal heads, and applies one of `linears` to each head. The projections have no biases.
    fn linear_by_head(&self, input: &Self::Tensor, linears: &[Linear], precision: Precision) -> Result<Self::Tensor>;

    /// Takes the same `columns` from each head.
    fn columns(&self, tensor: &Self::Tensor, head_size: usize, columns: Range<usize>) -> Result<Self::Tensor>;

    /// Concatenates two tensors head by head: each head of `first` is followed by the same head of `second`.
    fn join(&self, first: &Self::Tensor, second: &Self::Tensor, heads: usize) -> Result<Self::Tensor>;

    /// Caches the indexer's keys as [`Backend::attend`] does, and returns each row's scores for the positions up to its
    /// own. The scores may be left out for a row that has no more than the indexer's `top_k` positions.
    fn index(
        &self,
        queries_keys_weights: [&Self::Tensor; 3],
        indexer: &Indexer,
        plan: &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
    ) -> Result<Vec<Option<Vec<f32>>>>;

    /// Clamps each value to within `limit` of 0. A NaN stays NaN.
    fn clamp(&self, tensor: &mut Self::Tensor, limit: f32, precision: Precision) -> Result<()>;

    /// Prepares attention for a batch's rows. With a `window`, a row sees only that many positions, its own included.
    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<Self::AttentionPlan>;

    /// Computes causal attention. Stored rows enter their KV caches before any row reads from them.
    fn attend(
        &self,
        queries_keys_values: [&Self::Tensor; 3],
        params: AttentionParams,
        plan: &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Runs a recurrent mixer's convolution and scan on the outputs of its input projections. Stored rows enter their
    /// caches before any branch reads from them.
    fn scan(
        &self,
        projected: &[&Self::Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: &mut [(&mut Self::Cache, Retention)],
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Computes `activation(gate) * values`.
    fn gate(
        &self,
        gate: Self::Tensor,
        values: &Self::Tensor,
        activation: Activation,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Multiplies each row by `weight`, which repeats along a row that is longer, and then by `factor`.
    fn multiply(
        &self,
        input: &Self::Tensor,
        weight: &Weight,
        factor: f32,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Runs one MLP on all rows. With a `gate`, which has one value for each row, the output is scaled by its sigmoid.
    fn mlp(
        &self,
        input: &Self::Tensor,
        expert: &Mlp,
        gate: Option<&Self::Tensor>,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Runs each group's expert on the group's rows, and scales the outputs by their routing weights.
    fn experts(
        &self,
        input: &Self::Tensor,
        experts: &Experts,
        groups: &[ExpertGroup],
        precision: Precision,
    ) -> Result<Self::Mixture>;

    /// Lends one group's weighted output, to be read or changed.
    fn contribution<'m>(&self, mixture: &'m mut Self::Mixture, group: usize) -> Result<&'m mut Self::Tensor>;

    /// Sums each row's contributions in the order of `groups`, into a tensor shaped like `input`.
    fn accumulate(
        &self,
        input: &Self::Tensor,
        groups: &[ExpertGroup],
        mixture: Self::Mixture,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// Computes `total += addend * multiplier`, with the product rounded to f32.
    fn add_scaled(
        &self,
        total: &mut Self::Tensor,
        addend: &Self::Tensor,
        multiplier: f32,
        precision: Precision,
    ) -> Result<()>;

    fn divide(&self, tensor: &mut Self::Tensor, divisor: f32, precision: Precision) -> Result<()>;

    /// Replaces each value by `cap * tanh(value / cap)`.
    fn soft_cap(&self, tensor: &mut Self::Tensor, cap: f32, precision: Precision) -> Result<()>;
}
