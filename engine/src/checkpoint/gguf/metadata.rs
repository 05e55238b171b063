//! Reads the keys of one architecture, and remembers which were read, so that any other can be refused.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::formats::Config;
use crate::formats::gguf::Header;

/// Keys that start so say that the weights were rotated, and that the activations must be too.
const ROTATION_PREFIX: &str = "prism.";

/// Each method takes a key without the architecture's name and the dot that precede it in the file.
pub(super) struct Metadata<'a> {
    header: &'a Header,
    prefix: String,
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Metadata<'a> {
    pub fn new(header: &'a Header, architecture: &str) -> Self {
        Self { header, prefix: format!("{architecture}."), read: RefCell::default() }
    }

    /// Returns the key as the file spells it, and counts it as read.
    pub fn key(&self, key: &str) -> String {
        let whole = format!("{}{key}", self.prefix);
        self.read.borrow_mut().insert(whole.clone());
        whole
    }

    /// Accepts keys whose values cannot change what the model computes.
    pub fn ignore(&self, keys: &[&str]) {
        keys.iter().for_each(|key| drop(self.key(key)));
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.header.metadata.value(&self.key(key))
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.header.metadata.optional(&self.key(key))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.header.metadata.required(&self.key(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.header.metadata.size(&self.key(key))
    }

    /// Fails if the key has any value but this one.
    pub fn allow_only(&self, key: &str, allowed: impl Into<Value>) -> Result<()> {
        let allowed = allowed.into();
        let stated = self.value(key).unwrap_or(&allowed);
        ensure!(*stated == allowed, "{} is {stated}, but kengine implements only {allowed} here", self.key(key));
        Ok(())
    }

    /// The multi-token prediction layers, which follow those that are run.
    pub fn prediction_layers(&self) -> Result<Range<usize>> {
        let all = Config::default().with("num_hidden_layers", self.size("block_count")?).layers()?;
        let count: usize = self.optional("nextn_predict_layers")?.unwrap_or(0);
        ensure!(count < all, "{} leaves no layer to run", self.key("nextn_predict_layers"));
        Ok(all - count..all)
    }

    /// Reads a value for each layer that is run. The file has a list of them, or one for all.
    pub fn for_each_layer<T: DeserializeOwned + Clone>(&self, key: &str) -> Result<Vec<T>> {
        let Range { start: layers, end: all } = self.prediction_layers()?;
        if !self.value(key).is_some_and(Value::is_array) {
            return Ok(vec![self.required(key)?; layers]);
        }
        let mut values: Vec<T> = self.required(key)?;
        let count = values.len();
        ensure!(count == layers || count == all, "{} has {count} entries for {layers} layers", self.key(key));
        values.truncate(layers);
        Ok(values)
    }

    /// Reads a flag for each layer, and returns the first of `kinds` where it is false and the second where it is true.
    pub fn layer_kinds(&self, key: &str, kinds: [&'static str; 2]) -> Result<Vec<&'static str>> {
        Ok(self.for_each_layer::<bool>(key)?.into_iter().map(|flag| kinds[usize::from(flag)]).collect())
    }

    /// Reads a size that must be the same in each layer that has one.
    pub fn size_where_nonzero(&self, key: &str) -> Result<Option<usize>> {
        let sizes: BTreeSet<usize> = self.for_each_layer(key)?.into_iter().filter(|&size| size != 0).collect();
        ensure!(sizes.len() <= 1, "{} differs between layers, which kengine does not implement", self.key(key));
        Ok(sizes.first().copied())
    }

    /// Reads the size of one of `count` equal parts of the size under `key`.
    pub fn size_of_part(&self, key: &str, count: &str) -> Result<usize> {
        let (whole, parts) = (self.size(key)?, self.size(count)?);
        (whole.is_multiple_of(parts).then_some(whole / parts))
            .with_context(|| format!("{} is no multiple of {}", self.key(key), self.key(count)))
    }

    pub fn shape(&self, tensor: &str) -> Option<&'a [usize]> {
        self.header.tensors.iter().find(|entry| entry.name == tensor).map(|entry| &entry.shape[..])
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.shape(tensor).is_some()
    }

    /// Whether any layer has this tensor.
    pub fn has_in_a_layer(&self, tensor: &str) -> bool {
        let ending = format!(".{tensor}");
        self.header.tensors.iter().any(|entry| entry.name.ends_with(&ending))
    }

    /// Fails if the architecture has a key that nothing has read, since it may change what the model computes.
    pub fn refuse_unread_keys(&self) -> Result<()> {
        let (metadata, read) = (&self.header.metadata, self.read.borrow());
        let matters = |key: &&String| key.starts_with(&self.prefix) || key.starts_with(ROTATION_PREFIX);
        metadata.keys().filter(matters).filter(|key| !read.contains(*key)).try_for_each(|key| metadata.refuse(key))
    }
}
