//! The safetensors files of a checkpoint, and the match of their tensors to what a family needs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use super::Config;
use super::mapping::{Encoding, MappedTensor, map_file};
use crate::architecture::TensorSpec;

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The fingerprint reads pieces of this size: the first of some tensors, and others spread evenly over all.
const SAMPLE_BYTES: usize = 1024;
const SAMPLED_TENSORS: usize = 512;
const SPREAD_SAMPLES: usize = 2048;

pub(super) struct Stored {
    pub file: String,
    mapping: Arc<Mmap>,
    bytes: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Stored {
    pub fn values(&self) -> &[u8] {
        &self.mapping[self.bytes.clone()]
    }
}

pub(super) struct Shards {
    pub tensors: BTreeMap<String, Stored>,
    /// When each file was last written.
    pub modified: Vec<Option<SystemTime>>,
}

/// The files that an index names.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let config = Config::read(index)?.with_context(|| format!("{} is missing", index.display()))?;
    let files: BTreeMap<String, String> = config.required("weight_map").with_context(|| index.display().to_string())?;
    for file in files.values() {
        let stays_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, "{} names \"{file}\", which lies outside its folder", index.display());
    }
    Ok(files.into_values().collect())
}

impl Shards {
    /// Reads the headers only.
    pub fn open(folder: &Path) -> Result<Self> {
        let files = if folder.join(SINGLE_FILE).exists() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if folder.join(INDEX_FILE).exists() {
            shard_names(&folder.join(INDEX_FILE))?
        } else {
            bail!("{} holds neither {SINGLE_FILE} nor {INDEX_FILE}", folder.display());
        };
        let mut tensors = BTreeMap::<String, Stored>::new();
        let modified =
            files.iter().map(|file| folder.join(file).metadata().and_then(|found| found.modified()).ok()).collect();
        for file in files {
            let path = folder.join(&file);
            let mapping = map_file(&path)?;
            let (data_start, header) = read_header(&mapping).with_context(|| path.display().to_string())?;
            for (name, info) in header.tensors() {
                if let Some(earlier) = tensors.get(&name) {
                    bail!("tensor {name} is in both {} and {file}", earlier.file);
                }
                let stored = Stored {
                    file: file.clone(),
                    mapping: mapping.clone(),
                    bytes: data_start + info.data_offsets.0..data_start + info.data_offsets.1,
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                };
                tensors.insert(name, stored);
            }
        }
        Ok(Self { tensors, modified })
    }

    /// One tensor for each spec. A tensor that no spec asks for is an error too, since it means
    /// that the checkpoint computes something that we would leave out.
    pub fn bind(&self, specs: &[TensorSpec]) -> Result<Vec<MappedTensor>> {
        let mut used = BTreeSet::new();
        let mut bound = Vec::new();
        for spec in specs {
            let (name, stored) = (spec.names.iter())
                .find_map(|name| self.tensors.get_key_value(name))
                .with_context(|| format!("tensor {} is missing", spec.names[0]))?;
            let Stored { file, shape, .. } = stored;
            ensure!(
                *shape == spec.shape,
                "tensor {name} in {file} has the shape {shape:?}, but config.json implies {:?}",
                spec.shape
            );
            let encoding = match stored.dtype {
                Dtype::BF16 => Encoding::Bf16,
                Dtype::F16 => Encoding::F16,
                Dtype::F32 => Encoding::F32,
                other => bail!("tensor {name} in {file} is {other:?}, but kengine reads BF16, F16 and F32"),
            };
            used.insert(name);
            let (mapping, bytes) = (stored.mapping.clone(), stored.bytes.clone());
            bound.push(MappedTensor { mapping, bytes, encoding, width: shape[shape.len() - 1] });
        }
        if let Some((name, stored)) = self.tensors.iter().find(|(name, _)| !used.contains(name)) {
            bail!(
                "tensor {name} in {} is unused by the model that config.json describes ({} unused in all)",
                stored.file,
                self.tensors.len() - used.len()
            );
        }
        Ok(bound)
    }

    pub fn bytes(&self) -> usize {
        self.tensors.values().map(|stored| stored.bytes.len()).sum()
    }

    /// Covers every tensor's name, type and shape and a sample of the values, however they are
    /// sharded. Hashing all values would mean reading a model that may be larger than memory.
    pub fn fingerprint(&self) -> Sha256 {
        let mut hash = Sha256::new();
        let stride = self.tensors.len().div_ceil(SAMPLED_TENSORS);
        let (spacing, mut passed) = ((self.bytes() / SPREAD_SAMPLES).max(SAMPLE_BYTES), 0usize);
        for (index, (name, stored)) in self.tensors.iter().enumerate() {
            hash.update(format!("{name} {:?} {:?}\n", stored.dtype, stored.shape));
            let values = stored.values();
            let spread = (passed.next_multiple_of(spacing) - passed..values.len()).step_by(spacing);
            for start in index.is_multiple_of(stride).then_some(0).into_iter().chain(spread) {
                hash.update(&values[start..values.len().min(start + SAMPLE_BYTES)]);
            }
            passed += values.len();
        }
        hash
    }
}

/// Where the data starts, and the header.
fn read_header(file: &[u8]) -> Result<(usize, Metadata)> {
    const ADVICE: &str = "delete it and download it again";
    let size = file.len();
    ensure!(!file.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer: run `git lfs pull`");
    let (length, rest) = file.split_first_chunk().with_context(|| format!("truncated at {size} bytes: {ADVICE}"))?;
    let length = u64::from_le_bytes(*length);
    ensure!(length <= MAX_HEADER_BYTES, "not a safetensors file");
    let header = rest.get(..length as usize).with_context(|| format!("truncated at {size} bytes: {ADVICE}"))?;
    // Parsing also checks that the offsets are contiguous and fit the shapes.
    let header: Metadata = serde_json::from_slice(header).context("damaged safetensors header")?;
    let data_start = 8 + length as usize;
    let expected = data_start.saturating_add(header.data_len());
    ensure!(size >= expected, "truncated at {size} of {expected} bytes: {ADVICE}");
    ensure!(size == expected, "{size} bytes long, but its header describes {expected}: {ADVICE}");
    Ok((data_start, header))
}
