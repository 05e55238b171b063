//! Writes a checkpoint again with only some of its experts.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, View};
use serde_json::{Map, Value, json};

use super::fp8::SCALES_SUFFIX;
use super::shards::{Shards, Stored};
use super::{CONFIG_FILE, Checkpoint, GENERATION_FILE, INDEX_FILE, SINGLE_FILE, describe, mxfp4};
use crate::families::{self, Layout};
use crate::inventory::Role;
use crate::text::TEXT_FILES;

/// Other programs read these, and a licence must travel with the weights.
const FURTHER_FILES: [&str; 7] =
    ["vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model", "LICENSE", "LICENSE.txt", "NOTICE"];

/// A checkpoint that is about to be written. The kept experts keep their order, and are numbered from 0.
pub struct Pruned<'a> {
    source: &'a Checkpoint,
    shards: Shards,
    /// By layer, ascending.
    kept: &'a BTreeMap<usize, Vec<usize>>,
    config: Value,
}

struct Cut<'a> {
    stored: &'a Stored,
    shape: Vec<usize>,
    /// Along the first dimension. `None` keeps all.
    kept: Option<&'a [usize]>,
}

impl View for Cut<'_> {
    fn dtype(&self) -> Dtype {
        self.stored.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let bytes = self.stored.values();
        let Some(kept) = self.kept else { return bytes.into() };
        let each = bytes.len() / self.stored.shape[0];
        kept.iter().map(|expert| &bytes[expert * each..][..each]).collect::<Vec<_>>().concat().into()
    }

    fn data_len(&self) -> usize {
        let bytes = self.stored.values().len();
        self.kept.map_or(bytes, |kept| bytes / self.stored.shape[0] * kept.len())
    }
}

impl<'a> Pruned<'a> {
    pub fn new(source: &'a Checkpoint, kept: &'a BTreeMap<usize, Vec<usize>>) -> Result<Self> {
        ensure!(
            source.path().is_dir(),
            "prune writes safetensors, and so cannot read GGUF: prune the original checkpoint, and convert the result"
        );
        let info = source.info();
        let experts = kept.values().next().map_or(0, Vec::len);
        let is_sound = |ids: &Vec<usize>| {
            ids.len() == experts && ids.is_sorted_by(|a, b| a < b) && ids.iter().all(|&id| id < info.experts)
        };
        ensure!(
            experts >= info.top_k && kept.keys().eq(&info.expert_layers) && kept.values().all(is_sound),
            "every layer must keep the same number of its experts, and at least {}",
            info.top_k
        );
        let (size, groups) = (info.experts / info.expert_groups, info.expert_groups);
        let is_even = |ids: &Vec<usize>| {
            (0..groups).all(|group| ids.iter().filter(|&id| id / size == group).count() * groups == experts)
        };
        ensure!(
            kept.values().all(is_even),
            "the model's experts compete in {groups} groups, so each group must keep as many"
        );
        let config = describe(source.path(), Layout::Fused)?.0.with_experts(experts);
        families::describe(&config, Layout::Fused).context("the pruned model would not be valid")?;

        let shards = Shards::open(source.path())?;
        for spec in source.architecture.tensors.specs.iter().filter(|spec| matches!(spec.role, Role::Stacked { .. })) {
            let (name, stored) = shards.find(&spec.names)?;
            ensure!(
                stored.dtype != Dtype::F8_E4M3 || spec.shape.len() > 2,
                "{name} cannot be pruned, because its experts share FP8 scales"
            );
        }
        Ok(Self { source, shards, kept, config: config.into() })
    }

    /// Each of the source's weight files becomes one file. Tensors that the model does not run are left out.
    fn weight_files(&self) -> Vec<(String, Vec<(String, Cut<'_>)>)> {
        let specs = &self.source.architecture.tensors.specs;
        let roles: HashMap<&str, Role> =
            specs.iter().flat_map(|spec| spec.names.iter().map(|name| (name.as_str(), spec.role))).collect();
        let mut by_file = BTreeMap::<&str, Vec<_>>::new();
        for (name, stored) in &self.shards.tensors {
            let (mut new_name, mut cut) = (name.clone(), Cut { stored, shape: stored.shape.clone(), kept: None });
            // Scales go the way of their weights.
            let owner =
                name.strip_suffix(SCALES_SUFFIX).unwrap_or(name).replace(mxfp4::SCALES_SUFFIX, mxfp4::CODES_SUFFIX);
            match roles.get(owner.as_str()) {
                None => continue,
                Some(Role::Common) => {}
                Some(Role::Stacked { layer }) => {
                    (cut.kept, cut.shape[0]) = (Some(&self.kept[layer][..]), self.kept[layer].len())
                }
                Some(Role::Single { layer, expert }) => {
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

    fn copied_files(&self) -> impl Iterator<Item = &'static str> {
        let names = [GENERATION_FILE].into_iter().chain(TEXT_FILES).chain(FURTHER_FILES);
        names.filter(|name| self.source.path().join(name).is_file())
    }

    /// All that it writes, and what a loader would read in their place if an older model had left it.
    pub fn file_names(&self) -> Vec<String> {
        let fixed = [CONFIG_FILE, SINGLE_FILE, INDEX_FILE, GENERATION_FILE].into_iter().chain(TEXT_FILES);
        let mut names: Vec<String> = fixed.chain(self.copied_files()).map(str::to_owned).collect();
        names.extend(self.weight_files().into_iter().map(|(name, _)| name));
        names.sort();
        names.dedup();
        names
    }

    /// Returns the bytes of weights. The config comes last, so that no part can be loaded as a model.
    pub fn write(&self, folder: &Path) -> Result<usize> {
        let failed = |name: &str| format!("cannot write {}", folder.join(name).display());
        let write = |name: &str, contents: &[u8]| fs::write(folder.join(name), contents).with_context(|| failed(name));

        let (files, mut weight_map, mut bytes) = (self.weight_files(), Map::new(), 0);
        let is_sharded = files.len() > 1;
        for (file, tensors) in files {
            for (name, cut) in &tensors {
                weight_map.insert(name.clone(), json!(file));
                bytes += cut.data_len();
            }
            let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
            let (path, metadata) = (folder.join(&file), Some(metadata));
            // The library's own file is one that only its owner can read.
            let save = || {
                let permissions = fs::File::create(&path)?.metadata()?.permissions();
                safetensors::serialize_to_file(tensors, metadata, &path)?;
                anyhow::Ok(fs::set_permissions(&path, permissions)?)
            };
            save().with_context(|| failed(&file))?;
        }
        if is_sharded {
            let index = json!({"metadata": {"total_size": bytes}, "weight_map": weight_map});
            write(INDEX_FILE, format!("{index:#}\n").as_bytes())?;
        }
        for name in self.copied_files() {
            let path = self.source.path().join(name);
            write(name, &fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)?;
        }
        write(CONFIG_FILE, format!("{:#}\n", self.config).as_bytes())?;
        Ok(bytes)
    }
}
