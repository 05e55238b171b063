//! What a model's small files say of it. That is enough to read items for it, and to refuse it before a download.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::gguf;
use crate::architecture::Architecture;
use crate::formats::gguf::Header;
use crate::formats::names::{PACKED_SUFFIX, is_activation_scale, owner_of, renamings, tower_of};
use crate::formats::{self, CONFIG_FILE, Config, INDEX_FILE, Layout, QUANTISATION_FILE, Scheme, weight_map};
use crate::inventory::Inventory;
use crate::{ModelInfo, TextSource, families};

/// Each constructor fails unless kengine can run the model, as far as its argument shows.
#[derive(Clone)]
pub struct Description {
    pub(crate) architecture: Architecture,
    pub text: TextSource,
}

impl Description {
    /// `folder` need hold only `config.json`. If it has an index of shards, the tensors' names are checked too.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let index = folder.join(INDEX_FILE);
        let Settings { config, mut architecture, .. } = Settings::read(folder)?;
        if index.exists() {
            let names: BTreeSet<String> =
                weight_map(&index)?.into_keys().filter(|name| tower_of(name).is_none()).collect();
            architecture = describe_as_stored(&config, names.iter())?;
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

/// What a folder's config files say.
pub(super) struct Settings {
    pub config: Config,
    pub scheme: Scheme,
    /// The architecture under the usual names and with fused experts, since only the tensors show the real ones.
    pub architecture: Architecture,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let config = Config::read(&path)?.with_context(|| format!("{} is missing", path.display()))?;
        let in_config = || path.display().to_string();
        let architecture = families::describe(&config, Layout::Fused).with_context(in_config)?;
        let scheme = Scheme::of(&config.language_model()?).with_context(in_config)?;
        Ok(Self { config, scheme: scheme.or_in_file(&folder.join(QUANTISATION_FILE))?, architecture })
    }
}

/// Describes a model in the layout and under the prefix that its tensors' `names` show.
pub(super) fn describe_as_stored<'a>(
    config: &Config,
    names: impl Iterator<Item = &'a String> + Clone,
) -> Result<Architecture> {
    let mut architecture = families::describe(config, Layout::of(names.clone()))?;
    renamings(names).into_iter().for_each(|[from, to]| architecture.tensors.rename(from, to));
    Ok(architecture)
}

/// Fails if a tensor is missing or unused. Shapes and types are checked once the weights are at hand.
fn check_names(inventory: &Inventory, names: &BTreeSet<String>) -> Result<()> {
    let mut used = BTreeSet::new();
    for spec in &inventory.specs {
        let found =
            spec.names.iter().find(|name| names.contains(*name) || names.contains(&format!("{name}{PACKED_SUFFIX}")));
        used.insert(found.with_context(|| format!("tensor {} is missing", spec.names[0]))?);
    }
    match names
        .iter()
        .find(|name| !used.contains(&owner_of(name)) && !inventory.skips(name) && !is_activation_scale(name))
    {
        Some(name) => bail!("tensor {name} is unused by the model as kengine implements it"),
        None => Ok(()),
    }
}
