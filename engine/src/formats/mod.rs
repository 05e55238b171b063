//! The files of a checkpoint and the encodings of its weights. Nothing here knows a model family.

pub(crate) mod blocks;
mod config;
pub(crate) mod fp8;
pub(crate) mod gguf;
mod mapping;
pub(crate) mod mxfp4;
mod plain;
mod rows;
mod shards;
mod tensor;
pub(crate) mod unpacked;

use anyhow::{Result, ensure};

pub(crate) use config::{Config, read_text};
pub use mapping::WeightFiles;
pub(crate) use plain::{Encoding, WeightRows};
pub(crate) use rows::StoredRows;
pub use shards::{INDEX_FILE, SINGLE_FILE, indexed_bytes, shard_names};
pub(crate) use shards::{Layout, Shards, Stored, weight_map};
pub(crate) use tensor::MappedTensor;

pub const CONFIG_FILE: &str = "config.json";
pub const GENERATION_FILE: &str = "generation_config.json";
pub const QUANTISATION_FILE: &str = "hf_quant_config.json";
const DOWNLOAD_AGAIN: &str = "delete it and download it again";

/// Returns the name of the weights that a tensor of quantisation scales belongs to. Any other name is its own owner.
pub(crate) fn owner_of(name: &str) -> String {
    name.strip_suffix(fp8::SCALES_SUFFIX).unwrap_or(name).replace(mxfp4::SCALES_SUFFIX, mxfp4::CODES_SUFFIX)
}

fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(!file.starts_with(b"version "), "this is a Git LFS pointer: run `git lfs pull`");
    Ok(())
}
