//! The files of a checkpoint and the encodings of its weights. Nothing here knows a model family.

mod binding;
pub(crate) mod blocks;
mod config;
pub(crate) mod fp8;
pub(crate) mod gguf;
mod mapping;
pub(crate) mod mxfp4;
pub(crate) mod names;
pub(crate) mod nibbles;
mod plain;
mod rows;
mod scheme;
mod shards;
mod tensor;
pub(crate) mod unpacked;

use anyhow::{Result, ensure};

pub(crate) use config::{Config, EXPERT_COUNT_KEYS, TEXT_SECTION, read_text};
pub use mapping::WeightFiles;
pub(crate) use names::{Layout, PREDICTION_MODULE};
pub(crate) use plain::{Encoding, WeightRows};
pub(crate) use rows::StoredRows;
pub(crate) use scheme::Scheme;
pub use shards::{INDEX_FILE, SINGLE_FILE, indexed_bytes, shard_names, tower_shard_names};
pub(crate) use shards::{Shards, Stored, weight_map};
pub(crate) use tensor::MappedTensor;

pub const CONFIG_FILE: &str = "config.json";
pub const GENERATION_FILE: &str = "generation_config.json";
pub const QUANTISATION_FILE: &str = "hf_quant_config.json";
const DOWNLOAD_AGAIN: &str = "delete it and download it again";

fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(!file.starts_with(b"version "), "this is a Git LFS pointer: run `git lfs pull`");
    Ok(())
}
