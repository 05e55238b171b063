//! Typed access to a checkpoint's JSON files, with errors that name the key.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kengine_base::replace_non_finite;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// The largest size that a config may state. It keeps products of sizes from overflowing.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// The limit on the number of layers times the number of experts in a layer.
const MAX_CELLS: usize = 1 << 20;

/// Published checkpoints and transformers spell the number of experts differently.
pub(crate) const EXPERT_COUNT_KEYS: [&str; 3] = ["num_local_experts", "num_experts", "n_routed_experts"];

/// transformers 5 writes infinity as `{"__float__": "Infinity"}`. Older files have the bare word, and are read alike.
const FLOAT_TAG: &str = "__float__";

/// The section of a multimodal checkpoint's config that describes its language model.
pub(crate) const TEXT_SECTION: &str = "text_config";

#[derive(Clone, Debug, Default)]
pub(crate) struct Config(Map<String, Value>);

/// The text of a file without a byte-order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn read_bound(key: &str, value: &Value) -> Result<f32> {
    if value[FLOAT_TAG] == "Infinity" {
        return Ok(f32::INFINITY);
    }
    Config::default().with(key, value.clone()).required(key)
}

impl From<Config> for Map<String, Value> {
    fn from(config: Config) -> Self {
        config.0
    }
}

impl From<Map<String, Value>> for Config {
    fn from(fields: Map<String, Value>) -> Self {
        Self(fields)
    }
}

impl Config {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = read_text(path)? else { return Ok(None) };
        let text = replace_non_finite(&text, |word| json!({FLOAT_TAG: word}).to_string());
        let fields = serde_json::from_str(&text).with_context(|| format!("{} is not a JSON object", path.display()))?;
        Ok(Some(Self(fields)))
    }

    /// Returns the value under `key`. A null counts as absent.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        if let Some(word) = value[FLOAT_TAG].as_str() {
            bail!("{key} is {word}, but must be finite");
        }
        T::deserialize(value).map(Some).map_err(|error| anyhow!("{key}: {error}"))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("{key} is missing"))
    }

    /// A nested object, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(Self).filter(|section| !section.0.is_empty()))
    }

    /// The settings of the language model. A multimodal checkpoint has them in a section, except for a few that concern
    /// the whole checkpoint.
    pub fn language_model(&self) -> Result<Self> {
        let Some(mut text) = self.section(TEXT_SECTION)? else { return Ok(self.clone()) };
        for key in ["tie_word_embeddings", "quantization_config", "eos_token_id"] {
            text.0.extend(self.value(key).map(|value| (key.to_owned(), value.clone())));
        }
        Ok(text.with_default("model_type", self.value("model_type").cloned()))
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    pub fn with_default(self, key: &str, value: impl Into<Value>) -> Self {
        if self.value(key).is_some() { self } else { self.with(key, value) }
    }

    /// Returns this config with the sizes that transformers assumes where a key is absent.
    pub fn with_default_sizes<const N: usize>(&self, sizes: [(&str, usize); N]) -> Self {
        sizes.into_iter().fold(self.clone(), |config, (key, size)| config.with_default(key, size))
    }

    /// Returns this config with the settings of `other` in place of its own.
    pub fn overlaid(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// The first of a setting's spellings that the config has, or else the last.
    pub fn spelling<'k, const N: usize>(&self, keys: [&'k str; N]) -> &'k str {
        keys.into_iter().find(|key| self.value(key).is_some()).unwrap_or(keys[N - 1])
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        let size = self.optional(key)?;
        if let Some(size) = size {
            ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, but must be from 1 to {MAX_SIZE}");
        }
        Ok(size)
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.with_context(|| format!("{key} is missing"))
    }

    pub fn number_or(&self, key: &str, default: f32) -> Result<f32> {
        let number = self.optional(key)?.unwrap_or(default);
        ensure!(number.is_finite(), "{key} is too large for an f32");
        Ok(number)
    }

    /// Reads a bound on values, which may be infinite.
    pub fn bound(&self, key: &str) -> Result<Option<f32>> {
        self.value(key).map(|value| read_bound(key, value)).transpose()
    }

    /// Reads a lower and an upper bound.
    pub fn bounds(&self, key: &str) -> Result<Option<[f32; 2]>> {
        let Some([low, high]) = self.optional::<[Value; 2]>(key)? else { return Ok(None) };
        let [low, high] = [read_bound(key, &low)?, read_bound(key, &high)?];
        ensure!(low <= high, "{key} has a lower bound above its upper one");
        Ok(Some([low, high]))
    }

    /// Reads a boolean, or `default` if the key is absent. As in Python, a null is false.
    pub fn flag_or(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(default && !self.0.contains_key(key)))
    }

    /// Reads `sliding_window`, or `default` if the key is absent. A null turns the window off.
    pub fn window(&self, default: Option<usize>) -> Result<Option<usize>> {
        if self.0.contains_key("sliding_window") { self.optional_size("sliding_window") } else { Ok(default) }
    }

    /// Fails if a setting that we do not implement is present.
    pub fn refuse(&self, key: &str) -> Result<()> {
        ensure!(self.value(key).is_none(), "{key} is set, which kengine does not implement");
        Ok(())
    }

    pub fn allow_only(&self, key: &str, allowed: &[&str]) -> Result<()> {
        match self.optional::<String>(key)? {
            Some(value) if !allowed.contains(&value.as_str()) => {
                bail!("{key} is \"{value}\", but kengine implements only \"{}\"", allowed.join("\", \""))
            }
            _ => Ok(()),
        }
    }

    pub fn allow_only_flag(&self, key: &str, allowed: bool) -> Result<()> {
        ensure!(self.flag_or(key, allowed)? == allowed, "{key} is {}, which kengine does not implement", !allowed);
        Ok(())
    }

    pub fn allow_only_number(&self, key: &str, allowed: f32) -> Result<()> {
        let value = self.number_or(key, allowed)?;
        ensure!(value == allowed, "{key} is {value}, but kengine implements only {allowed}");
        Ok(())
    }

    pub fn allow_only_keys(&self, allowed: &[&str]) -> Result<()> {
        self.keys().filter(|key| !allowed.contains(&key.as_str())).try_for_each(|key| self.refuse(key))
    }

    /// Returns the same config with another number of experts in a layer.
    pub fn with_experts(self, experts: usize) -> Self {
        self.with_count(&EXPERT_COUNT_KEYS, experts)
    }

    pub fn without_prediction_layers(self) -> Self {
        self.with_count(&["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"], 0)
    }

    fn with_count(mut self, keys: &[&str], count: usize) -> Self {
        for &key in keys {
            if self.value(key).is_some() {
                self.0[key] = count.into();
            }
        }
        if let Some(Value::Object(text)) = self.0.get_mut(TEXT_SECTION) {
            *text = Self(std::mem::take(text)).with_count(keys, count).0;
        }
        self
    }

    pub fn layers(&self) -> Result<usize> {
        let layers = self.size("num_hidden_layers")?;
        ensure!(
            layers <= MAX_LAYERS,
            "num_hidden_layers is {layers}; the limits are {MAX_LAYERS} layers and {MAX_CELLS} experts in all"
        );
        Ok(layers)
    }

    /// Reads the number of routed experts in a layer. `published_key` is the one of [`EXPERT_COUNT_KEYS`] that the
    /// family's checkpoints use, and is tried first.
    pub fn experts(&self, published_key: &str) -> Result<usize> {
        let key = [published_key].into_iter().chain(EXPERT_COUNT_KEYS).find(|key| self.value(key).is_some());
        let (experts, layers) = (self.size(key.unwrap_or(published_key))?, self.layers()?);
        ensure!(
            layers * experts <= MAX_CELLS,
            "{layers} layers of {experts} experts are past the limit of {MAX_CELLS} in all"
        );
        Ok(experts)
    }
}
