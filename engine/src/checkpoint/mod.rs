//! A model folder in the Hugging Face layout.

mod config;
pub(crate) mod fp8;
mod mapping;
pub(crate) mod mxfp4;
mod prune;
mod shards;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

pub(crate) use config::{Config, read_text};
pub(crate) use mapping::{Encoding, MappedTensor, StoredRows, WeightRows};
pub use prune::Pruned;
use shards::Shards;
pub(crate) use shards::{INDEX_FILE, SINGLE_FILE, shard_names};

use crate::architecture::{Architecture, FeedForward};
use crate::families::Layout;
use crate::{ModelInfo, families};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";

/// Tells one checkpoint from another.
#[derive(Clone, Debug)]
pub struct Identity {
    pub config_sha256: String,
    /// Over the tensors' names, types and shapes, and a sample of their values.
    pub weights_fingerprint: String,
    pub weights_bytes: usize,
    /// When each weight file was last written, which shows an edit that the sample misses.
    pub modified: Vec<Option<SystemTime>>,
}

/// A folder whose config we implement and whose tensors match it. Only headers and router biases have been read.
pub struct Checkpoint {
    folder: PathBuf,
    identity: Identity,
    end_tokens: Vec<u32>,
    pub(crate) architecture: Architecture,
    pub(crate) tensors: Vec<MappedTensor>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let (config, architecture) = describe(folder, Layout::Fused)?;
        let shards = Shards::open(folder)?;
        let mut architecture = match shards.layout() {
            Layout::Fused => architecture,
            layout => families::describe(&config, layout)?,
        };
        let in_folder = || folder.display().to_string();
        let tensors = shards.bind(&architecture.tensors, fp8::block_size(&config)?).with_context(in_folder)?;
        read_biases(&mut architecture, &tensors).with_context(in_folder)?;
        let identity = Identity {
            config_sha256: hex(&Sha256::digest(std::fs::read(folder.join(CONFIG_FILE))?)),
            weights_fingerprint: hex(&shards.fingerprint().finalize()),
            weights_bytes: shards.bytes(),
            modified: shards.modified,
        };
        let end_tokens = end_tokens(folder, &config)?;
        Ok(Self { folder: folder.to_owned(), identity, end_tokens, architecture, tensors })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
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
pub(crate) fn check_config(folder: &Path) -> Result<()> {
    describe(folder, Layout::Fused).map(drop)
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
