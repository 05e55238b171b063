//! What a model's small files say of it. That is enough to read items for it, and to refuse it before a download.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::gguf;
use crate::architecture::Architecture;
use crate::formats::gguf::Header;
use crate::formats::{self, CONFIG_FILE, Config, INDEX_FILE, Layout, QUANTISATION_FILE, fp8, owner_of, weight_map};
use crate::inventory::Inventory;
use crate::{ModelInfo, TextSource, families};

/// Each constructor fails unless kengine can run the model, as far as its argument shows.
pub struct Description {
    pub(crate) architecture: Architecture,
    pub text: TextSource,
}

impl Description {
    /// `folder` need hold only `config.json`. If it has an index of shards, the tensors' names are checked too.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let index = folder.join(INDEX_FILE);
        let (config, mut architecture) = describe(folder, Layout::Fused)?;
        if index.exists() {
            let names: BTreeSet<String> = weight_map(&index)?.into_keys().collect();
            architecture = families::describe(&config, Layout::of(names.iter()))?;
            check_names(&architecture.tensors, &names).context(INDEX_FILE)?;
        }
        Ok(Self { architecture, text: TextSource { path: folder.to_owned(), gguf: None } })
    }

    /// Describes the GGUF model at `path` from `parts`, the headers of its files. There must be at least one.
    pub fn of_gguf(path: &Path, parts: Vec<Header>) -> Result<Self> {
        let header = formats::gguf::join(parts)?;
        header.tensors.iter().try_for_each(|tensor| tensor.storage().map(drop))?;
        let architecture = gguf::describe(&header)?.1;
        check_names(&architecture.tensors, &header.tensors.iter().map(|tensor| tensor.name.clone()).collect())?;
        Ok(Self { architecture, text: TextSource { path: path.to_owned(), gguf: Some(Arc::new(header.metadata)) } })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.architecture.info
    }
}

pub(super) fn describe(folder: &Path, layout: Layout) -> Result<(Config, Architecture)> {
    let path = folder.join(CONFIG_FILE);
    let config = Config::read(&path)?.with_context(|| format!("{} is missing", path.display()))?;
    let in_config = || path.display().to_string();
    let is_fp8 = fp8::block_size(&config).with_context(in_config)?.is_some();
    refuse_model_optimizer(&folder.join(QUANTISATION_FILE), is_fp8)?;
    let architecture = families::describe(&config, layout).with_context(in_config)?;
    Ok((config, architecture))
}

/// NVIDIA's Model Optimizer names its format in a file of its own, and may leave `config.json` as it was.
fn refuse_model_optimizer(path: &Path, is_fp8: bool) -> Result<()> {
    let Some(settings) = Config::read(path)? else { return Ok(()) };
    let algorithm = settings.value("quantization").and_then(|section| section.get("quant_algo"));
    match algorithm.or(settings.value("quant_algo")).and_then(|name| name.as_str()) {
        Some(name) if !(is_fp8 && name.to_uppercase().starts_with("FP8")) => {
            bail!("{}: the weights are in Model Optimizer's {name}, which kengine does not read", path.display())
        }
        _ => Ok(()),
    }
}

/// Fails if a tensor is missing or unused. Shapes and types are checked once the weights are at hand.
fn check_names(inventory: &Inventory, names: &BTreeSet<String>) -> Result<()> {
    let mut used = BTreeSet::new();
    for spec in &inventory.specs {
        let found = spec.names.iter().find(|name| names.contains(*name));
        used.insert(found.with_context(|| format!("tensor {} is missing", spec.names[0]))?);
    }
    match names.iter().find(|name| !used.contains(&owner_of(name)) && !inventory.skips(name)) {
        Some(name) => bail!("tensor {name} is unused by the model as kengine implements it"),
        None => Ok(()),
    }
}
