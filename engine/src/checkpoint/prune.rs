//! Writes a checkpoint again with only some of its experts.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, View};
use serde_json::{Map, json};

use super::shards::{Shards, Stored};
use super::{CONFIG_FILE, Checkpoint, GENERATION_FILE, INDEX_FILE, SINGLE_FILE, describe};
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
    experts: usize,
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
        self.stored.values().len() / self.stored.shape[0] * self.shape[0]
    }
}

impl<'a> Pruned<'a> {
    pub fn new(source: &'a Checkpoint, kept: &'a BTreeMap<usize, Vec<usize>>) -> Result<Self> {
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
        Ok(Self { source, shards: Shards::open(source.folder())?, kept, experts })
    }

    /// Each of the source's weight files becomes one file.
    fn weight_files(&self) -> Vec<(String, Vec<(&str, Cut<'_>)>)> {
        let layer_of: HashMap<&str, usize> = (self.source.architecture.tensors.0.iter())
            .filter_map(|spec| Some((spec, spec.experts_of_layer?)))
            .flat_map(|(spec, layer)| spec.names.iter().map(move |name| (name.as_str(), layer)))
            .collect();
        let mut by_file = BTreeMap::<&str, Vec<_>>::new();
        for (name, stored) in &self.shards.tensors {
            let kept = layer_of.get(name.as_str()).map(|layer| self.kept[layer].as_slice());
            let mut shape = stored.shape.clone();
            shape[0] = kept.map_or(shape[0], <[usize]>::len);
            by_file.entry(&stored.file).or_default().push((name.as_str(), Cut { stored, shape, kept }));
        }
        let count = by_file.len();
        let name = |number: usize| {
            if count == 1 { SINGLE_FILE.to_owned() } else { format!("model-{number:05}-of-{count:05}.safetensors") }
        };
        (1..).map(name).zip(by_file.into_values()).collect()
    }

    fn copied_files(&self) -> impl Iterator<Item = &'static str> {
        let names = [GENERATION_FILE].into_iter().chain(TEXT_FILES).chain(FURTHER_FILES);
        names.filter(|name| self.source.folder().join(name).is_file())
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
                weight_map.insert((*name).to_owned(), json!(file));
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
            let path = self.source.folder().join(name);
            write(name, &fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)?;
        }
        let (config, _) = describe(self.source.folder())?;
        write(CONFIG_FILE, format!("{:#}\n", config.with_experts(self.experts)).as_bytes())?;
        Ok(bytes)
    }
}
