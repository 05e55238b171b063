//! A pruned GGUF file. Each expert is whole blocks, so its bytes are copied and nothing is quantised again.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use kengine_base::CancelToken;
use serde_json::Value;

use super::{Cut, Kept};
use crate::Checkpoint;
use crate::formats::Shards;
use crate::formats::gguf::{self, Edit, Entry, Header, Tensor};
use crate::inventory::Role;

const PREDICTION_LAYERS: &str = "nextn_predict_layers";

pub struct PrunedGguf<'a> {
    source: &'a Checkpoint,
    kept: &'a Kept,
    experts: usize,
    /// The file as it is stored, without what loading it has converted.
    header: Header,
    shards: Shards,
    /// The start of the model's own keys, which is its architecture's name and a dot.
    prefix: String,
    pub(super) keeps_prediction_layers: Option<bool>,
}

fn layer_of(tensor: &str) -> Option<usize> {
    tensor.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

impl<'a> PrunedGguf<'a> {
    pub(super) fn new(source: &'a Checkpoint, kept: &'a Kept, experts: usize) -> Result<Self> {
        let ((header, shards), info) = (gguf::open(source.path())?, source.info());
        let prefix = header.metadata.required::<String>("general.architecture")? + ".";
        // One count serves all layers, and nothing ranks the experts of a layer that is not run.
        let drafting = Vec::from_iter(shards.tensors.keys().filter(|name| layer_of(name) >= Some(info.layers)));
        let fits = experts == info.experts || !drafting.iter().any(|name| name.contains("_exps."));
        let keeps_prediction_layers = (!drafting.is_empty()).then_some(fits);
        let pruned = Self { source, kept, experts, header, shards, prefix, keeps_prediction_layers };
        pruned.tensors()?;
        Ok(pruned)
    }

    fn tensors(&self) -> Result<Vec<Tensor<'_>>> {
        let (info, specs) = (self.source.info(), &self.source.architecture.tensors.specs);
        let roles: HashMap<_, _> =
            specs.iter().flat_map(|spec| spec.names.iter().map(|name| (name, spec.role))).collect();
        let mut tensors = Vec::new();
        for Entry { name, type_id, .. } in &self.header.tensors {
            let (mut new_name, mut cut) = (name.clone(), Cut::whole(&self.shards.tensors[name]));
            match roles.get(name) {
                _ if layer_of(name) >= Some(info.layers) && self.keeps_prediction_layers == Some(false) => continue,
                Some(Role::Stacked { layer }) => {
                    ensure!(cut.shape[0] == info.experts, "{name} cannot be pruned, because the experts share it");
                    (cut.kept, cut.shape[0]) = (Some(&self.kept[layer][..]), self.experts);
                }
                Some(Role::Single { layer, expert }) => {
                    let Ok(id) = self.kept[layer].binary_search(expert) else { continue };
                    new_name = name.replace(&format!(".{expert}.weight"), &format!(".{id}.weight"));
                }
                Some(Role::Common) | None => {}
            }
            let pieces = cut.pieces();
            tensors.push((Entry { name: new_name, shape: cut.shape, type_id: *type_id, offset: 0 }, pieces));
        }
        Ok(tensors)
    }

    /// Passes the file to `write` piece by piece, and returns the size of its weights in bytes.
    pub fn write(&self, cancel: &CancelToken, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<usize> {
        let drops_layers = self.keeps_prediction_layers == Some(false);
        let (blocks, layers) =
            (self.header.metadata.size(&format!("{}block_count", self.prefix))?, self.source.info().layers);
        let is_by_layer = |key: &str| {
            let list = self.header.metadata.value(key).and_then(Value::as_array).filter(|list| list.len() == blocks);
            key.starts_with(&self.prefix)
                && !key.ends_with("sections")
                && list.is_some_and(|list| !list.iter().any(Value::is_string))
        };
        let edit = |key: &str| match key.strip_prefix(&self.prefix).unwrap_or(key) {
            "expert_count" => Edit::Count(self.experts),
            "block_count" if drops_layers => Edit::Count(layers),
            PREDICTION_LAYERS if drops_layers => Edit::Drop,
            // A label such as 32x101M counts the experts.
            "general.size_label" => Edit::Drop,
            _ if drops_layers && is_by_layer(key) => Edit::Shorten { from: blocks, to: layers },
            _ => Edit::Keep,
        };
        let tensors = self.tensors()?;
        let mut write = |piece: &[u8]| cancel.check().and_then(|()| write(piece));
        let written = gguf::write(self.source.path(), &self.header, edit, &tensors, &mut write);
        self.source.weight_files().check().and(self.shards.files.check()).and(written)?;
        Ok(tensors.iter().flat_map(|(_, pieces)| pieces).map(|piece| piece.len()).sum())
    }
}
