//! The rows of a log or a trace, packed in memory, since those formats cannot be read out of order.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::POSITIONS;
use safetensors::Dtype;

use crate::Run;
use crate::series::{Series, Store};
use crate::stage_id::{EXPERTS, SCORES, SPAN, StageId, WEIGHTS, in_layer};
use crate::trace::{Entry, Trace};

/// The memory limit for one file's rows. Two files must fit in the memory that `compare` promises.
pub(crate) const MAX_MIB: usize = 160;

/// The fixed overhead that is counted for each tensor, however few rows it has.
const TENSOR_BYTES: usize = 512;
pub(crate) const NO_EXPERT: i16 = -1;

struct Growing {
    dtype: Dtype,
    positions: Vec<u32>,
    bytes: Vec<u8>,
    row_bytes: usize,
    /// The encoded value that pads a row that is shorter than the others.
    padding: Vec<u8>,
}

impl Growing {
    fn widen(&mut self, row_bytes: usize) {
        let old = std::mem::replace(&mut self.row_bytes, row_bytes);
        if old != row_bytes {
            let padding = self.padding.repeat((row_bytes - old) / self.padding.len());
            let row = |index: usize| self.bytes[index * old..][..old].iter().chain(&padding).copied();
            self.bytes = (0..self.positions.len()).flat_map(row).collect();
        }
    }
}

/// The item and the position that a row belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct At {
    pub item: usize,
    pub position: u32,
}

#[derive(Default)]
pub(crate) struct Held {
    tensors: BTreeMap<(usize, String), Growing>,
    bytes: usize,
    /// The largest number of experts in any row.
    top_k: usize,
}

impl Held {
    pub fn push_experts(&mut self, at: At, layer: usize, ids: &[i16]) -> Result<()> {
        self.top_k = self.top_k.max(ids.len());
        self.push(at, in_layer(layer, EXPERTS), Dtype::I16, ids, NO_EXPERT, i16::to_le_bytes)
    }

    pub fn push_weights(&mut self, at: At, layer: usize, weights: &[f32]) -> Result<()> {
        self.push(at, in_layer(layer, WEIGHTS), Dtype::F32, weights, 0.0, f32::to_le_bytes)
    }

    pub fn push_scores(&mut self, at: At, layer: usize, scores: &[f32]) -> Result<()> {
        self.push(at, in_layer(layer, SCORES), Dtype::F32, scores, f32::NEG_INFINITY, f32::to_le_bytes)
    }

    pub fn push_span(&mut self, at: At, stage_id: StageId, span: [f64; 5]) -> Result<()> {
        self.push(at, format!("{}.{SPAN}", stage_id.tensor()), Dtype::F64, &span, 0.0, f64::to_le_bytes)
    }

    fn push<T: Copy, const N: usize>(
        &mut self,
        At { item, position }: At,
        name: String,
        dtype: Dtype,
        values: &[T],
        padding: T,
        encode: fn(T) -> [u8; N],
    ) -> Result<()> {
        let tensor = self.tensors.entry((item, name)).or_insert_with(|| {
            self.bytes += TENSOR_BYTES;
            Growing { dtype, positions: Vec::new(), bytes: Vec::new(), row_bytes: N, padding: encode(padding).into() }
        });
        ensure!(
            tensor.positions.last().is_none_or(|&last| last < position),
            "position {position} of item {item} comes twice or out of order: in {POSITIONS}, `skip` a forward that \
             repeats"
        );
        let row_bytes = tensor.row_bytes.max(N * values.len());
        self.bytes += size_of::<u32>() + row_bytes * (tensor.positions.len() + 1) - tensor.bytes.len();
        check_size(self.bytes)?;
        tensor.widen(row_bytes);
        tensor.positions.push(position);
        let padded = values.iter().copied().chain(std::iter::repeat(padding));
        tensor.bytes.extend(padded.take(row_bytes / N).flat_map(encode));
        Ok(())
    }

    /// Moves the traces into `run`, and adds an empty walk for each item that lacks one.
    pub fn finish(mut self, run: &mut Run) -> Result<()> {
        let mut traces = BTreeMap::<usize, Trace>::new();
        for ((item, name), mut tensor) in self.tensors {
            if name.ends_with(EXPERTS) || name.ends_with(WEIGHTS) {
                let row_bytes = tensor.row_bytes.max(self.top_k * tensor.padding.len());
                self.bytes += row_bytes * tensor.positions.len() - tensor.bytes.len();
                check_size(self.bytes)?;
                tensor.widen(row_bytes);
            }
            let Growing { dtype, positions, bytes, row_bytes, padding } = tensor;
            let (width, store) = (row_bytes / padding.len(), Store::Memory(Arc::new(bytes)));
            let series = Series { name: name.clone(), positions: Arc::new(positions), width, dtype, store };
            traces.entry(item).or_default().entries.insert(name, Entry::Held(series));
            run.walks.entry(item).or_default();
        }
        ensure!(!traces.is_empty(), "it holds no rows to compare");
        run.shape.top_k = (self.top_k > 0).then_some(self.top_k);
        *run.held() = traces.into_iter().map(|(item, trace)| (item, Arc::new(trace))).collect();
        Ok(())
    }
}

pub(crate) fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_MIB << 20, "its rows take more than the limit of {MAX_MIB} MiB: split it by prompt");
    Ok(())
}

pub(crate) fn expert_id(text: &str) -> Result<i16> {
    text.trim().parse().ok().filter(|&id| id >= 0).with_context(|| format!("\"{text}\" is no expert's id"))
}
