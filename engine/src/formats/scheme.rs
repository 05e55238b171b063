//! How a checkpoint says that its weights are quantised.
//!
//! The settings only have to rule out what would change the meaning of the stored values. Which tensors are quantised
//! is seen from the tensors themselves, since published lists of exceptions are incomplete.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Config;

/// The names of Model Optimizer's formats that are read. A mixed checkpoint has FP8 and NVFP4 in different layers.
const MODEL_OPTIMIZER_FORMATS: [&str; 5] =
    ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION"];

#[derive(Clone, Debug, Default)]
pub(crate) enum Scheme {
    /// No settings are needed for floats, nor for MXFP4 and GGUF, whose tensors describe themselves.
    #[default]
    Plain,
    /// FP8 with a scale for each block of these rows and columns. One scale for a matrix is a block of unlimited size.
    BlockFp8([usize; 2]),
    CompressedTensors(Strategies),
    ModelOptimizer,
}

/// The ways in which the groups of a compressed-tensors config share scales, besides by channel.
#[derive(Clone, Debug, Default)]
pub(crate) struct Strategies {
    pub fp8_block: Option<[usize; 2]>,
    /// Whether some FP8 weights have one scale for a whole tensor.
    pub has_fp8_by_tensor: bool,
    pub int4_group_sizes: Vec<usize>,
    /// Whether all INT4 weights have zero points.
    pub needs_zero_points: bool,
}

impl Scheme {
    /// Reads the language model's `quantization_config`.
    pub fn of(config: &Config) -> Result<Self> {
        let read = |section: Config| match section.required::<String>("quant_method")?.as_str() {
            "mxfp4" => Ok(Self::Plain),
            "fp8" => block_fp8(&section),
            "compressed-tensors" => compressed_tensors(&section),
            "modelopt" => model_optimizer(&section),
            other => {
                bail!("quant_method is \"{other}\", but kengine reads only fp8, mxfp4, compressed-tensors and modelopt")
            }
        };
        config.section("quantization_config")?.map_or(Ok(Self::Plain), read).context("quantization_config")
    }

    /// NVIDIA's Model Optimizer names its format in a file of its own, and may leave `config.json` as it was.
    pub fn or_in_file(self, path: &Path) -> Result<Self> {
        let Some(settings) = Config::read(path)? else { return Ok(self) };
        let section = settings.section("quantization")?.unwrap_or(settings);
        let is_fp8 = section
            .value("quant_algo")
            .and_then(Value::as_str)
            .is_none_or(|name| name.to_uppercase().starts_with("FP8"));
        match self {
            Self::CompressedTensors(_) => Ok(self),
            Self::BlockFp8(_) if is_fp8 => Ok(self),
            _ => model_optimizer(&section).with_context(|| path.display().to_string()),
        }
    }

    /// Whether the checkpoint may hold scales for activations and for the KV cache, which kengine does not quantise.
    pub fn has_activation_scales(&self) -> bool {
        matches!(self, Self::CompressedTensors(_) | Self::ModelOptimizer)
    }
}

fn block(section: &Config, key: &str) -> Result<Option<[usize; 2]>> {
    let block: Option<[u32; 2]> = section.optional(key)?;
    ensure!(block.is_none_or(|block| !block.contains(&0)), "{key} holds a 0");
    Ok(block.map(|block| block.map(|size| size as usize)))
}

fn block_fp8(section: &Config) -> Result<Scheme> {
    section.allow_only("fmt", &["e4m3", "float8_e4m3fn"])?;
    section.allow_only("activation_scheme", &["dynamic"])?;
    Ok(Scheme::BlockFp8(block(section, "weight_block_size")?.unwrap_or([usize::MAX; 2])))
}

fn model_optimizer(section: &Config) -> Result<Scheme> {
    section.allow_only("quant_algo", &MODEL_OPTIMIZER_FORMATS)?;
    let layers: BTreeMap<String, Map<String, Value>> = section.optional("quantized_layers")?.unwrap_or_default();
    for (name, layer) in layers {
        Config::from(layer).allow_only("quant_algo", &MODEL_OPTIMIZER_FORMATS).context(name)?;
    }
    Ok(Scheme::ModelOptimizer)
}

fn compressed_tensors(section: &Config) -> Result<Scheme> {
    // A transform rotates the weights, and the model is then right only if the activations are rotated too.
    ensure!(
        section.section("transform_config")?.is_none(),
        "transform_config is set, which kengine does not implement"
    );
    if let Some(sparsity) = section.section("sparsity_config")? {
        sparsity.allow_only("format", &["dense"]).context("sparsity_config")?;
    }
    let groups: BTreeMap<String, Map<String, Value>> = section.optional("config_groups")?.unwrap_or_default();
    let mut strategies = Strategies::default();
    let mut symmetries = Vec::new();
    for (name, group) in groups {
        let Some(weights) = Config::from(group).section("weights")? else { continue };
        symmetries.extend(strategies.add(&weights).with_context(|| format!("the weights of {name}"))?);
    }
    strategies.needs_zero_points = !symmetries.is_empty() && !symmetries.contains(&true);
    Ok(Scheme::CompressedTensors(strategies))
}

impl Strategies {
    /// Takes in one group's settings for its weights. For INT4 it returns whether they are symmetric.
    fn add(&mut self, weights: &Config) -> Result<Option<bool>> {
        let kind = weights.optional::<String>("type")?.unwrap_or("int".into());
        let (bits, is_symmetric) =
            (weights.optional_size("num_bits")?.unwrap_or(8), weights.flag_or("symmetric", true)?);
        ensure!(is_symmetric || kind == "int", "symmetric is false, which kengine implements only for INT4");
        match (kind.as_str(), bits) {
            ("float", 8) => {
                weights.allow_only("strategy", &["channel", "tensor", "block"])?;
                self.has_fp8_by_tensor |= weights.value("strategy").is_none_or(|strategy| strategy == "tensor");
                self.fp8_block = block(weights, "block_structure")?.or(self.fp8_block);
            }
            ("float", 4) => weights.allow_only_number("group_size", 16.0)?,
            ("int", 4) => {
                weights.allow_only("strategy", &["group", "channel"])?;
                let is_reordered = |order: &Value| order == true || order == "group" || order == "dynamic";
                ensure!(
                    !weights.value("actorder").is_some_and(is_reordered),
                    "actorder reorders the groups, which kengine does not implement"
                );
                // A group size of -1 stands for a whole channel.
                let size = weights.optional::<i32>("group_size")?.filter(|&size| size > 0);
                self.int4_group_sizes.extend(size.map(|size| size as usize));
                return Ok(Some(is_symmetric));
            }
            _ => bail!("they are {kind} of {bits} bits, but kengine reads FP8, INT4 and NVFP4"),
        }
        Ok(None)
    }
}
