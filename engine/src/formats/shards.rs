//! The weight files of a checkpoint, and the match of their tensors to what a family needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use super::blocks::Quantisation;
use super::fp8::{Blocks, SCALES_SUFFIX};
use super::mapping::{Mapping, WeightFiles};
use super::tensor::{Format, MappedTensor, Span};
use super::{CONFIG_FILE, Config, DOWNLOAD_AGAIN, Encoding, mxfp4, refuse_lfs_pointer};
use crate::inventory::Inventory;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The safetensors format's own limit on a header's size.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The fingerprint reads samples of this size: one from the start of some tensors, and others spread evenly over all
/// the weights.
const SAMPLE_BYTES: usize = 1024;
const SAMPLED_TENSORS: usize = 512;
const SPREAD_SAMPLES: usize = 2048;

/// How a checkpoint stores its experts. No config says so, and it is inferred from the tensors' names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    PerExpert,
    /// A layer's experts share one tensor for gate and up, and one for down.
    Fused,
    /// The experts are fused, and quantised to MXFP4.
    Mxfp4,
    /// A layer's experts share three tensors: one each for gate, up and down.
    Stacked,
}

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

    fn encoding(&self, name: &str) -> Result<Encoding> {
        match self.dtype {
            Dtype::BF16 => Ok(Encoding::Bf16),
            Dtype::F16 => Ok(Encoding::F16),
            Dtype::F32 => Ok(Encoding::F32),
            other => bail!(
                "tensor {name} in {} is {other:?}, but kengine reads BF16, F16, F32 and scaled F8_E4M3",
                self.file
            ),
        }
    }
}

pub(crate) struct Shards {
    pub tensors: BTreeMap<String, Stored>,
    pub files: WeightFiles,
    /// Where the model's settings are, for messages.
    pub described_by: &'static str,
}

/// The files that an index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    Ok(weight_map(index)?.into_values().collect())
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

impl Layout {
    /// Tells the layout of safetensors from the names of their tensors.
    pub fn of<'a>(names: impl Iterator<Item = &'a String> + Clone) -> Self {
        let has = |ending: &str| names.clone().any(|name| name.ends_with(ending));
        match (has(".experts.gate_up_proj_blocks"), has(".experts.gate_up_proj")) {
            (true, _) => Self::Mxfp4,
            (_, true) => Self::Fused,
            _ => Self::PerExpert,
        }
    }
}

impl Shards {
    /// Maps a folder's safetensors files, and reads only their headers.
    pub fn open(folder: &Path) -> Result<Self> {
        let files = if folder.join(SINGLE_FILE).exists() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if folder.join(INDEX_FILE).exists() {
            shard_names(&folder.join(INDEX_FILE))?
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
        Ok(Self { tensors, files: mapped, described_by: CONFIG_FILE })
    }

    pub fn layout(&self) -> Layout {
        Layout::of(self.tensors.keys())
    }

    /// Checks the shapes of an MXFP4 weight, and returns the name and the bytes of its scales.
    fn bind_mxfp4(&self, name: &str, codes: &Stored, shape: &[usize]) -> Result<(&String, Span)> {
        let (scales_name, scales) = self.find(&[name.replace(mxfp4::CODES_SUFFIX, mxfp4::SCALES_SUFFIX)])?;
        let (&width, rows) = shape.split_last().context("a weight has no shape")?;
        ensure!(width.is_multiple_of(mxfp4::RUN), "tensor {name} is MXFP4, but config.json implies rows of {width}");
        let runs = [rows, &[width / mxfp4::RUN]].concat();
        for (name, stored, expected) in
            [(name, codes, [&runs[..], &[mxfp4::RUN / 2]].concat()), (scales_name, scales, runs)]
        {
            let Stored { file, dtype, shape, .. } = stored;
            ensure!(
                (*dtype, shape) == (Dtype::U8, &expected),
                "tensor {name} in {file} is {dtype:?} {shape:?}, but config.json implies U8 {expected:?}"
            );
        }
        Ok((scales_name, scales.span.clone()))
    }

    /// Finds the tensor for each spec. A tensor that no spec asks for is an error too, since it means that the
    /// checkpoint computes something that we would leave out.
    pub fn bind(&self, inventory: &Inventory, fp8_block: Option<[usize; 2]>) -> Result<Vec<MappedTensor>> {
        let (mut used, mut bound) = (BTreeSet::new(), Vec::new());
        for spec in &inventory.specs {
            let (name, stored) = self.find(&spec.names)?;
            let (Stored { file, shape, .. }, width) = (stored, spec.shape[spec.shape.len() - 1]);
            let stored_name = name.clone();
            used.insert(name);
            if name.ends_with(mxfp4::CODES_SUFFIX) {
                let (name, scales) = self.bind_mxfp4(name, stored, &spec.shape)?;
                used.insert(name);
                bound.push(MappedTensor {
                    name: stored_name,
                    span: stored.span.clone(),
                    format: Format::Mxfp4 { scales },
                    width,
                });
                continue;
            }
            // GGUF leaves out leading dimensions of 1.
            ensure!(
                spec.shape
                    .strip_suffix(&shape[..])
                    .is_some_and(|rest| !shape.is_empty() && rest.iter().all(|&size| size == 1)),
                "tensor {name} in {file} has the shape {shape:?}, but {} implies {:?}",
                self.described_by,
                spec.shape
            );
            let format = match (fp8_block, &shape[..]) {
                (Some(block), &[ref stack @ .., rows, columns]) if stored.dtype == Dtype::F8_E4M3 => {
                    let (name, scales) = self.find(&[format!("{name}{SCALES_SUFFIX}")])?;
                    let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
                    let expected = [stack, &grid].concat();
                    // A matrix's only scale may be saved without its two dimensions.
                    let is_bare =
                        grid == [1, 1] && scales.shape.iter().product::<usize>() == stack.iter().product::<usize>();
                    ensure!(
                        scales.shape == expected || is_bare,
                        "tensor {name} in {} has the shape {:?}, but weight_block_size implies {expected:?}",
                        scales.file,
                        scales.shape
                    );
                    used.insert(name);
                    let blocks = Blocks { matrix_rows: rows, size: [block[0].min(rows), block[1].min(columns)] };
                    Format::Fp8 { blocks, scales: scales.span.clone(), scale_encoding: scales.encoding(name)? }
                }
                _ => stored
                    .quantisation
                    .map_or_else(|| stored.encoding(name).map(Format::Plain), |kind| Ok(Format::Blocks(kind)))?,
            };
            bound.push(MappedTensor { name: stored_name, span: stored.span.clone(), format, width });
        }

        let mut unused = self.tensors.iter().filter(|(name, _)| !used.contains(name) && !inventory.skips(name));
        if let Some((name, stored)) = unused.next() {
            bail!(
                "tensor {name} in {} is unused by the model that {} describes ({} unused in all)",
                stored.file,
                self.described_by,
                1 + unused.count()
            );
        }
        Ok(bound)
    }

    /// Finds a tensor by the first of its `names` that the checkpoint has.
    pub fn find(&self, names: &[String]) -> Result<(&String, &Stored)> {
        names
            .iter()
            .find_map(|name| self.tensors.get_key_value(name))
            .with_context(|| format!("tensor {} is missing", names[0]))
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
