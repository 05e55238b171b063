//! Which weights stay on the device. The routed experts that do not fit are streamed: each batch uploads those that
//! its tokens chose, one layer at a time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kengine_base::ErrorKind;
use kengine_base::setting::{BATCH_TOKENS, DEVICE};

use crate::architecture::{Architecture, Layer, Moe};
use crate::formats::MappedTensor;

/// This much is kept free for logits and for the kernels' tables, whatever the batch.
pub(super) const FIXED_BYTES: usize = 1 << 30;

/// A layer holds up to this many values for each that enters or leaves its projections, since norms, rotations and
/// gradients make tensors of their own.
const COPIES: usize = 2;

pub(crate) struct Residency {
    /// Whether each of the checkpoint's tensors is uploaded once and for all.
    pub(super) stays: Vec<bool>,
    /// The memory that is then left for caches.
    pub(super) spare_bytes: usize,
}

impl Residency {
    /// Fails, with the memory that it needs, unless the model can run in `free` bytes.
    pub fn plan(
        tensors: &[MappedTensor],
        architecture: &Architecture,
        batch_tokens: usize,
        free: usize,
    ) -> Result<Self> {
        let row_bytes = COPIES * architecture.activations_per_token() * size_of::<f32>();
        let working = FIXED_BYTES + batch_tokens.saturating_mul(row_bytes).min(usize::MAX / 2);
        let bytes = |indices: &BTreeSet<usize>| -> usize {
            let rows = indices.iter().map(|&index| tensors[index].all());
            let distinct: BTreeMap<_, usize> =
                rows.map(|rows| (rows.bytes().as_ptr(), rows.parts().map(<[u8]>::len).sum())).collect();
            distinct.values().sum()
        };
        let of_experts = |moe: &Moe| -> BTreeSet<usize> {
            let of_expert =
                |expert| Vec::from_iter(moe.experts.get(expert).parts().iter().map(|part| part.weight.tensor));
            (0..moe.rule.experts).flat_map(of_expert).collect()
        };
        let layers: Vec<BTreeSet<usize>> = architecture.layers.iter().filter_map(Layer::moe).map(of_experts).collect();
        // A tensor of one dimension is small, and is widened when it is first needed.
        let mut stays: Vec<bool> = architecture.tensors.specs.iter().map(|spec| spec.shape.len() > 1).collect();
        let all = bytes(&(0..tensors.len()).collect());
        // With less than a tenth of its weights for caches, a large model could run few sequences at once.
        if all + all / 10 + working <= free {
            return Ok(Self { stays, spare_bytes: free - all - working });
        }

        let sizes: Vec<usize> = layers.iter().map(bytes).collect();
        let least = all - sizes.iter().sum::<usize>() + sizes.iter().max().unwrap_or(&0);
        let needed = least + least / 10 + working;
        if needed > free {
            let [all, needed, working, free] = [all, needed, working, free].map(|bytes| bytes as f64 / 1e9);
            return Err(ErrorKind::OutOfMemory.error(format!(
                "the model has {all:.1} GB of weights, and needs {needed:.1} GB there even with its experts streamed, \
                 but {free:.1} GB is free. Of that, {working:.1} GB is to work in, which grows with {BATCH_TOKENS}. \
                 {DEVICE} cpu reads weights from the disk, and has no such limit"
            )));
        }
        // Half of what is left goes to caches, since larger batches share each upload of the streamed experts.
        let mut kept = 0;
        for (indices, size) in layers.iter().zip(sizes) {
            if kept + size <= (free - needed) / 2 {
                kept += size;
            } else {
                indices.iter().for_each(|&index| stays[index] = false);
            }
        }
        Ok(Self { stays, spare_bytes: free - least - kept - working })
    }
}
