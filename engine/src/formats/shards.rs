//! The weight files of a checkpoint, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use super::blocks::Quantisation;
use super::mapping::{Mapping, WeightFiles};
use super::names::tower_of;
use super::tensor::Span;
use super::{CONFIG_FILE, Config, DOWNLOAD_AGAIN, refuse_lfs_pointer};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The safetensors format's own limit on a header's size.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The fingerprint reads samples of this size: one from the start of some tensors, and others spread evenly over all
/// the weights.
const SAMPLE_BYTES: usize = 1024;
const SAMPLED_TENSORS: usize = 512;
const SPREAD_SAMPLES: usize = 2048;

pub(crate) struct Stored {
    pub file: String,
    pub(super) span: Span,
    pub dtype: Dtype,
    /// The block format of a quantised GGUF tensor, whose `dtype` is then U8.
    pub quantisation: Option<Quantisation>,
    pub shape: Vec<usize>,
}

impl Stored {
    pub fn values(&self) -> &[u8] {
        self.span.bytes()
    }
}

pub(crate) struct Shards {
    pub tensors: BTreeMap<String, Stored>,
    pub files: WeightFiles,
    /// The vision and audio modules that the checkpoint has besides.
    pub towers: BTreeSet<&'static str>,
    /// Where the model's settings are, for messages.
    pub described_by: &'static str,
}

/// The files that an index names for the language model.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    Ok(files_of(&weight_map(index)?, Part::LanguageModel))
}

/// The files that an index names for the vision and audio towers.
pub fn tower_shard_names(index: &Path) -> Result<BTreeSet<String>> {
    Ok(files_of(&weight_map(index)?, Part::Towers))
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    LanguageModel,
    Towers,
}

impl Part {
    fn has(self, tensor: &str) -> bool {
        tower_of(tensor).is_some() == (self == Self::Towers)
    }
}

fn files_of(weight_map: &BTreeMap<String, String>, part: Part) -> BTreeSet<String> {
    weight_map.iter().filter(|(name, _)| part.has(name)).map(|(_, file)| file.clone()).collect()
}

/// Reads an index: each tensor's name, and the file that holds it.
pub(crate) fn weight_map(index: &Path) -> Result<BTreeMap<String, String>> {
    let config = Config::read(index)?.with_context(|| format!("{} is missing", index.display()))?;
    let files: BTreeMap<String, String> = config.required("weight_map").with_context(|| index.display().to_string())?;
    for file in files.values() {
        let stays_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, "{} names \"{file}\", which lies outside its folder", index.display());
    }
    Ok(files)
}

/// The size of all weights, if the index says.
pub fn indexed_bytes(index: &Path) -> Option<usize> {
    Config::read(index).ok()??.section("metadata").ok()??.optional("total_size").ok()?
}

impl Shards {
    /// Maps the safetensors files of a folder's language model, and reads only their headers. Files that hold nothing
    /// but towers need not exist.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_part(folder, Part::LanguageModel)
    }

    pub fn open_towers(folder: &Path) -> Result<Self> {
        Self::open_part(folder, Part::Towers)
    }

    fn open_part(folder: &Path, part: Part) -> Result<Self> {
        let mut towers = BTreeSet::new();
        let files = if folder.join(SINGLE_FILE).exists() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if folder.join(INDEX_FILE).exists() {
            let weight_map = weight_map(&folder.join(INDEX_FILE))?;
            towers.extend(weight_map.keys().filter_map(|name| tower_of(name)));
            files_of(&weight_map, part)
        } else {
            bail!("{} holds neither {SINGLE_FILE} nor {INDEX_FILE}", folder.display());
        };
        let mut tensors = BTreeMap::<String, Stored>::new();
        let mut mapped = WeightFiles::default();
        for file in files {
            let path = folder.join(&file);
            let mapping = Mapping::open(&path)?;
            mapped.0.push(mapping.clone());
            let (data_start, header) = read_header(&mapping).with_context(|| path.display().to_string())?;
            for (name, info) in header.tensors() {
                towers.extend(tower_of(&name));
                if !part.has(&name) {
                    continue;
                }
                if let Some(earlier) = tensors.get(&name) {
                    bail!("tensor {name} is in both {} and {file}", earlier.file);
                }
                let stored = Stored {
                    file: file.clone(),
                    span: Span {
                        mapping: mapping.clone(),
                        bytes: data_start + info.data_offsets.0..data_start + info.data_offsets.1,
                    },
                    dtype: info.dtype,
                    quantisation: None,
                    shape: info.shape.clone(),
                };
                tensors.insert(name, stored);
            }
        }
        Ok(Self { tensors, files: mapped, towers, described_by: CONFIG_FILE })
    }

    pub fn bytes(&self) -> usize {
        self.tensors.values().map(|stored| stored.values().len()).sum()
    }

    /// Hashes every tensor's name, type and shape and a sample of the values, however they are sharded. Hashing all
    /// values would mean reading a model that may be larger than memory.
    pub fn fingerprint(&self) -> Sha256 {
        let mut hash = Sha256::new();
        let files: BTreeMap<&str, &Span> = self.tensors.values().map(|stored| (&*stored.file, &stored.span)).collect();
        files.values().for_each(|file| file.expect_scattered_reads(true));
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
        files.values().for_each(|file| file.expect_scattered_reads(false));
        hash
    }
}

/// Returns the offset at which a safetensors file's data starts, and its header.
fn read_header(file: &[u8]) -> Result<(usize, Metadata)> {
    let size = file.len();
    refuse_lfs_pointer(file)?;
    let (length, rest) =
        file.split_first_chunk().with_context(|| format!("truncated at {size} bytes: {DOWNLOAD_AGAIN}"))?;
    let length = u64::from_le_bytes(*length);
    ensure!(length <= MAX_HEADER_BYTES, "not a safetensors file");
    let header = rest.get(..length as usize).with_context(|| format!("truncated at {size} bytes: {DOWNLOAD_AGAIN}"))?;
    // Parsing also checks that the offsets are contiguous and fit the shapes.
    let header: Metadata = serde_json::from_slice(header).context("damaged safetensors header")?;
    let data_start = 8 + length as usize;
    let expected = data_start.saturating_add(header.data_len());
    ensure!(size >= expected, "truncated at {size} of {expected} bytes: {DOWNLOAD_AGAIN}");
    ensure!(size == expected, "{size} bytes long, but its header describes {expected}: {DOWNLOAD_AGAIN}");
    Ok((data_start, header))
}
