//! A model's files: a folder in the Hugging Face layout, or GGUF.

mod config;
pub(crate) mod fp8;
pub(crate) mod gguf;
mod graft;
mod mapping;
pub(crate) mod mxfp4;
mod prune;
mod rows;
mod sample;
mod shards;
pub(crate) mod unpacked;

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

pub(crate) use config::{Config, read_text};
pub(crate) use mapping::MappedTensor;
pub use prune::Pruned;
pub(crate) use rows::{Encoding, StoredRows, WeightRows};
pub use sample::write_sample;
use shards::Shards;
pub(crate) use shards::{INDEX_FILE, SINGLE_FILE, indexed_bytes, shard_names};

use crate::architecture::{Architecture, FeedForward};
use crate::families::Layout;
use crate::{ModelInfo, TextSource, families};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
const DOWNLOAD_AGAIN: &str = "delete it and download it again";

/// Tells one checkpoint from another.
#[derive(Clone, Debug)]
pub struct Identity {
    /// For GGUF, of the config that its metadata stands for.
    pub config_sha256: String,
    /// Over the tensors' names, types and shapes, and a sample of their values.
    pub weights_fingerprint: String,
    pub weights_bytes: usize,
    /// When each weight file was last written, which shows an edit that the sample misses.
    pub modified: Vec<Option<SystemTime>>,
}

/// A model whose config we implement and whose tensors match it. Only headers and router biases have been read.
pub struct Checkpoint {
    text: TextSource,
    identity: Identity,
    end_tokens: Vec<u32>,
    pub(crate) architecture: Architecture,
    pub(crate) tensors: Vec<MappedTensor>,
}

impl Checkpoint {
    /// `path` is a folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open_folder(path) } else { Self::open_gguf(path) }
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let (config, architecture) = describe(folder, Layout::Fused)?;
        let shards = Shards::open(folder)?;
        let architecture = match shards.layout() {
            Layout::Fused => architecture,
            layout => families::describe(&config, layout)?,
        };
        let (end_tokens, spelt) = (end_tokens(folder, &config)?, std::fs::read(folder.join(CONFIG_FILE))?);
        let text = TextSource { path: folder.to_owned(), gguf: None };
        Self::bind(architecture, shards, fp8::block_size(&config)?, &spelt, end_tokens, text)
            .with_context(|| folder.display().to_string())
    }

    fn open_gguf(file: &Path) -> Result<Self> {
        let (header, shards) = gguf::open(file)?;
        let bind = || {
            let ((config, architecture), end_tokens) = (gguf::describe(&header)?, gguf::end_tokens(&header.metadata)?);
            let text = TextSource { path: file.to_owned(), gguf: Some(Arc::new(header.metadata)) };
            Self::bind(
                architecture,
                shards,
                None,
                serde_json::Value::from(config).to_string().as_bytes(),
                end_tokens,
                text,
            )
        };
        bind().with_context(|| file.display().to_string())
    }

    fn bind(
        mut architecture: Architecture,
        shards: Shards,
        fp8_block: Option<[usize; 2]>,
        config: &[u8],
        end_tokens: Vec<u32>,
        text: TextSource,
    ) -> Result<Self> {
        let tensors = shards.bind(&architecture.tensors, fp8_block)?;
        read_biases(&mut architecture, &tensors)?;
        let identity = Identity {
            config_sha256: hex(&Sha256::digest(config)),
            weights_fingerprint: hex(&shards.fingerprint().finalize()),
            weights_bytes: shards.bytes(),
            modified: shards.modified,
        };
        Ok(Self { text, identity, end_tokens, architecture, tensors })
    }

    fn path(&self) -> &Path {
        &self.text.path
    }

    pub fn text(&self) -> &TextSource {
        &self.text
    }

    pub fn info(&self) -> &ModelInfo {
        &self.architecture.info
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The tokens that end a generation.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}

/// Routing runs on the host, whatever the backend.
fn read_biases(architecture: &mut Architecture, tensors: &[MappedTensor]) -> Result<()> {
    for layer in &mut architecture.layers {
        let FeedForward::Moe(moe) = &mut layer.feed_forward else { continue };
        let Some(bias) = &moe.bias else { continue };
        moe.rule.bias = tensors[bias.tensor].all().to_f32().into();
        let name = &architecture.tensors.specs[bias.tensor].names[0];
        ensure!(moe.rule.bias.iter().all(|bias| bias.is_finite()), "tensor {name} holds NaN or infinity");
    }
    Ok(())
}

/// Fails unless we implement all that the folder's config asks for.
pub(crate) fn describe_folder(folder: &Path) -> Result<Architecture> {
    Ok(describe(folder, Layout::Fused)?.1)
}

/// Fails unless we implement all that the header asks for.
pub(crate) fn describe_gguf(header: &gguf::Header) -> Result<Architecture> {
    header.tensors.iter().try_for_each(|tensor| tensor.storage().map(drop))?;
    Ok(gguf::describe(header)?.1)
}

fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(!file.starts_with(b"version "), "this is a Git LFS pointer: run `git lfs pull`");
    Ok(())
}

fn describe(folder: &Path, layout: Layout) -> Result<(Config, Architecture)> {
    let path = folder.join(CONFIG_FILE);
    let config = Config::read(&path)?.with_context(|| format!("{} is missing", path.display()))?;
    let architecture = fp8::block_size(&config)
        .and_then(|_| families::describe(&config, layout))
        .with_context(|| path.display().to_string())?;
    Ok((config, architecture))
}

/// As in transformers, the generation config replaces the model's where there is one.
fn end_tokens(folder: &Path, config: &Config) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Ids {
        One(u32),
        Many(Vec<u32>),
    }
    let generation = Config::read(&folder.join(GENERATION_FILE))?;
    let (file, source) = generation.as_ref().map_or((CONFIG_FILE, config), |generation| (GENERATION_FILE, generation));
    Ok(match source.optional("eos_token_id").with_context(|| folder.join(file).display().to_string())? {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
    })
}

/// Lower-case hexadecimal, as digests are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
