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
pub(crate) use shards::{Layout, Shards, Stored};
pub(crate) use tensor::MappedTensor;

pub const CONFIG_FILE: &str = "config.json";
pub const GENERATION_FILE: &str = "generation_config.json";
const DOWNLOAD_AGAIN: &str = "delete it and download it again";

fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(!file.starts_with(b"version "), "this is a Git LFS pointer: run `git lfs pull`");
    Ok(())
}
