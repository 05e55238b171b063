//! A pruned checkpoint in the Hugging Face layout.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::CancelToken;

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value, json};

use super::{Cut, Kept};
use crate::checkpoint::{Checkpoint, Settings, companion_files};
use crate::families;

use crate::formats::names::{is_activation_scale, owner_of};
use crate::formats::{CONFIG_FILE, GENERATION_FILE, INDEX_FILE, Layout, QUANTISATION_FILE, SINGLE_FILE, Shards};
use crate::inventory::Role;
use crate::text::TEXT_FILES;

pub struct PrunedFolder<'a> {
    source: &'a Checkpoint,
    kept: &'a Kept,
    roles: HashMap<&'a str, Role>,
    config: Value,
    /// The vision and audio towers, which are copied as they are.
    towers: Shards,
    pub(super) keeps_prediction_layers: Option<bool>,
}

/// Writes straight to `path`. The library's own writer goes through a hidden file, which a kill would leave behind.
fn write_safetensors(path: &Path, mut tensors: Vec<(String, Cut)>, cancel: &CancelToken) -> Result<()> {
    // The widest types go first, so that every tensor is aligned.
    tensors.sort_by(|(a_name, a), (b_name, b)| b.stored.dtype.cmp(&a.stored.dtype).then(a_name.cmp(b_name)));
    let mut end = 0;
    let describe = |(name, cut): &(String, Cut)| {
        let start = end;
        end += cut.byte_count();
        (name.clone(), TensorInfo { dtype: cut.stored.dtype, shape: cut.shape.clone(), data_offsets: (start, end) })
    };
    let about = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(about), tensors.iter().map(describe).collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = BufWriter::new(File::create_new(path)?);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for piece in tensors.iter().flat_map(|(_, cut)| cut.pieces()) {
        cancel.check()?;
        file.write_all(piece)?;
    }
    Ok(file.flush()?)
}

fn is_drafting(source: &Checkpoint, tensor: &str) -> bool {
    source.architecture.tensors.prediction_layers.iter().any(|start| tensor.starts_with(start))
}

impl<'a> PrunedFolder<'a> {
    pub(super) fn new(source: &'a Checkpoint, kept: &'a Kept, experts: usize) -> Result<Self> {
        let info = source.info();
        // One count in the config serves all layers, and nothing ranks the experts of a layer that is not run.
        let drafting: Vec<&String> = source.shards.tensors.keys().filter(|name| is_drafting(source, name)).collect();
        let fits = experts == info.experts || !drafting.iter().any(|name| name.contains(".experts."));
        let keeps_prediction_layers = (!drafting.is_empty()).then_some(fits);
        let config = Settings::read(source.path())?.config.with_experts(experts);
        let config = if keeps_prediction_layers == Some(true) { config } else { config.without_prediction_layers() };
        families::describe(&config, Layout::Fused).context("the pruned model would not be valid")?;

        let towers = Shards::open_towers(source.path()).context("the pruned model needs the towers too")?;
        let specs = &source.architecture.tensors.specs;
        let roles = specs.iter().flat_map(|spec| spec.names.iter().map(|name| (name.as_str(), spec.role))).collect();
        let pruned =
            Self { source, kept, roles, config: Value::Object(config.into()), towers, keeps_prediction_layers };
        for (name, stored) in &source.shards.tensors {
            let is_cut = matches!(pruned.roles.get(owner_of(name).as_str()), Some(Role::Stacked { .. }))
                && !is_activation_scale(name);
            ensure!(
                !is_cut || stored.shape.first() == Some(&info.experts),
                "{name} cannot be pruned, because the experts share it"
            );
        }
        Ok(pruned)
    }

    /// Each of the source's weight files becomes one file. Their names do not depend on which experts stay.
    fn weight_files(&self) -> Vec<(String, Vec<(String, Cut<'_>)>)> {
        let mut by_file = BTreeMap::<&str, Vec<_>>::new();
        for (name, stored) in self.source.shards.tensors.iter().chain(&self.towers.tensors) {
            let (mut new_name, mut cut) = (name.clone(), Cut::whole(stored));
            // A tensor of quantisation scales is pruned in the same way as its weights.
            match self.roles.get(owner_of(name).as_str()) {
                None if is_drafting(self.source, name) && self.keeps_prediction_layers == Some(true) => {}
                None if self.source.architecture.tensors.skips(name) => continue,
                None => {}
                Some(Role::Stacked { .. }) if is_activation_scale(name) => {}
                Some(Role::Common) => {}
                Some(Role::Stacked { layer }) => {
                    (cut.kept, cut.shape[0]) = (Some(&self.kept[layer][..]), self.kept[layer].len())
                }
                Some(Role::Single { layer, expert }) => {
                    by_file.entry(&stored.file).or_default();
                    let Ok(id) = self.kept[layer].binary_search(expert) else { continue };
                    new_name = name.replace(&format!(".experts.{expert}."), &format!(".experts.{id}."));
                }
            }
            by_file.entry(&stored.file).or_default().push((new_name, cut));
        }
        let count = by_file.len();
        let name = |number: usize| {
            if count == 1 { SINGLE_FILE.to_owned() } else { format!("model-{number:05}-of-{count:05}.safetensors") }
        };
        (1..).map(name).zip(by_file.into_values()).collect()
    }

    fn copied_files(&self) -> impl Iterator<Item = String> {
        companion_files(self.source.path()).into_iter().filter(|name| self.source.path().join(name).is_file())
    }

    /// The files that [`Self::write`] writes, and what a loader would read in their place if an older model had left
    /// it.
    pub fn file_names(&self) -> Vec<String> {
        let fixed =
            [CONFIG_FILE, SINGLE_FILE, INDEX_FILE, GENERATION_FILE, QUANTISATION_FILE].into_iter().chain(TEXT_FILES);
        let mut names: Vec<String> = fixed.map(str::to_owned).chain(self.copied_files()).collect();
        // A file in a subfolder is claimed by that folder.
        names.iter_mut().for_each(|name| name.truncate(name.find('/').unwrap_or(name.len())));
        names.extend(self.weight_files().into_iter().map(|(name, _)| name));
        names.sort();
        names.dedup();
        names
    }

    /// Writes the checkpoint, and returns the size of its weights in bytes. The config is written last, so that a
    /// partial folder cannot be loaded as a model.
    pub fn write(&self, folder: &Path, cancel: &CancelToken) -> Result<usize> {
        let failed = |name: &str| format!("cannot write {}", folder.join(name).display());
        let write = |name: &str, contents: &[u8]| fs::write(folder.join(name), contents).with_context(|| failed(name));

        let (files, mut weight_map, mut bytes) = (self.weight_files(), Map::new(), 0);
        let is_sharded = files.len() > 1;
        for (file, tensors) in files.into_iter().filter(|(_, tensors)| !tensors.is_empty()) {
            for (name, cut) in &tensors {
                weight_map.insert(name.clone(), json!(file));
                bytes += cut.byte_count();
            }
            let written = write_safetensors(&folder.join(&file), tensors, cancel).with_context(|| failed(&file));
            self.source.weight_files().check().and(self.towers.files.check()).and(written)?;
        }
        if is_sharded {
            let index = json!({"metadata": {"total_size": bytes}, "weight_map": weight_map});
            write(INDEX_FILE, format!("{index:#}\n").as_bytes())?;
        }
        for name in self.copied_files() {
            let path = self.source.path().join(&name);
            fs::create_dir_all(folder.join(&name).with_file_name("")).with_context(|| failed(&name))?;
            write(&name, &fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)?;
        }
        write(CONFIG_FILE, format!("{:#}\n", self.config).as_bytes())?;
        Ok(bytes)
    }
}
