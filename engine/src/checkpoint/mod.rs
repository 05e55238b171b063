//! A model's files, matched to its family: a folder in the Hugging Face layout, or GGUF.

mod companions;
mod description;
mod gguf;
mod graft;
mod prune;
mod sample;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::LATENT_NORM_EPS;
use kengine_base::{hex, sha256};
use serde::Deserialize;
use sha2::Digest;

pub use companions::companion_files;
pub use description::Description;
use description::{Settings, describe_as_stored};
pub use prune::Pruned;
pub use sample::write_sample;

use crate::architecture::{Architecture, Attention, Layer, Operator, Projections};

use crate::formats::{
    self, CONFIG_FILE, Config, GENERATION_FILE, INDEX_FILE, MappedTensor, SINGLE_FILE, Scheme, Shards, WeightFiles,
};
use crate::inventory::Weight;
use crate::text::gguf_end_tokens;
use crate::{ModelInfo, TextSource};

/// The digests and the size that tell one checkpoint from another.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The digest of `config.json`, or for GGUF of the config that its metadata stands for.
    pub config_sha256: String,
    /// A digest of the tensors' names, types and shapes, and a sample of their values.
    pub weights_fingerprint: String,
    pub weights_bytes: usize,
}

/// A model whose config we implement and whose tensors match it. Only headers and a few small tensors have been read.
#[derive(Clone)]
pub struct Checkpoint {
    text: TextSource,
    shards: Arc<Shards>,
    weight_files: WeightFiles,
    identity: Identity,
    end_tokens: Vec<u32>,
    pub(crate) architecture: Architecture,
    pub(crate) tensors: Vec<MappedTensor>,
}

impl Checkpoint {
    /// Opens the checkpoint at `path`, which is a folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open_folder(path) } else { Self::open_gguf(path) }
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let Settings { config, scheme, .. } = Settings::read(folder)?;
        let shards = Shards::open(folder)?;
        let architecture = describe_as_stored(&config, shards.tensors.keys())?;
        let (end_tokens, spelt) =
            (end_tokens(folder, &config.language_model()?)?, std::fs::read(folder.join(CONFIG_FILE))?);
        let text = TextSource { path: folder.to_owned(), gguf: None };
        Self::bind(architecture, shards, &scheme, &spelt, end_tokens, text)
            .with_context(|| folder.display().to_string())
    }

    fn open_gguf(file: &Path) -> Result<Self> {
        let (header, shards) = formats::gguf::open(file)?;
        let bind = || {
            let ((config, architecture), end_tokens) = (gguf::describe(&header)?, gguf_end_tokens(&header.metadata)?);
            let text = TextSource { path: file.to_owned(), gguf: Some(Arc::new(header.metadata)) };
            Self::bind(
                architecture,
                shards,
                &Scheme::Plain,
                serde_json::Value::Object(config.into()).to_string().as_bytes(),
                end_tokens,
                text,
            )
        };
        bind().with_context(|| file.display().to_string())
    }

    fn bind(
        mut architecture: Architecture,
        shards: Shards,
        scheme: &Scheme,
        config: &[u8],
        end_tokens: Vec<u32>,
        text: TextSource,
    ) -> Result<Self> {
        let tensors = shards.bind(&architecture.tensors, scheme)?;
        read_routing_rules(&mut architecture, &tensors)?;
        read_rope_divisors(&mut architecture, &tensors)?;
        let identity = Identity {
            config_sha256: sha256(config),
            weights_fingerprint: hex(&shards.fingerprint().finalize()),
            weights_bytes: shards.bytes(),
        };
        let weight_files = shards.files.clone();
        weight_files.check()?;
        Ok(Self { text, shards: Arc::new(shards), weight_files, identity, end_tokens, architecture, tensors })
    }

    fn path(&self) -> &Path {
        &self.text.path
    }

    pub fn weight_files(&self) -> &WeightFiles {
        &self.weight_files
    }

    /// The paths of all files that belong to the checkpoint, which no job may replace. Some need not exist.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if self.path().is_dir() {
            let names = [CONFIG_FILE, INDEX_FILE, SINGLE_FILE]
                .map(str::to_owned)
                .into_iter()
                .chain(companion_files(self.path()));
            files.extend(names.map(|name| self.path().join(name)));
            files.extend(
                formats::tower_shard_names(&self.path().join(INDEX_FILE))
                    .into_iter()
                    .flatten()
                    .map(|name| self.path().join(name)),
            );
        }
        files.extend(self.weight_files.paths().map(Path::to_owned));
        files
    }

    /// The names of the vision and audio modules, which are not run.
    pub fn towers(&self) -> Vec<&'static str> {
        self.shards.towers.iter().copied().collect()
    }

    /// Gives the norms inside MLA another epsilon. The [`Identity`] changes with it, as it would with the config.
    pub fn with_latent_epsilon(mut self, epsilon: f32) -> Result<Self> {
        let norms: Vec<_> = self.architecture.latent_norms().collect();
        ensure!(!norms.is_empty(), "{LATENT_NORM_EPS} is for models with latent attention, and this one has none");
        if norms.iter().any(|norm| norm.epsilon != epsilon) {
            norms.into_iter().for_each(|norm| norm.epsilon = epsilon);
            self.identity.config_sha256 = sha256(format!("{} {epsilon}", self.identity.config_sha256).as_bytes());
        }
        Ok(self)
    }

    /// The config's `rms_norm_eps`, if the norms inside MLA have another epsilon.
    pub fn disputed_epsilon(&self) -> Option<f32> {
        let (stated, layers) = (self.architecture.final_norm.epsilon, &self.architecture.layers);
        let differs = |attention: &Attention| matches!(&attention.projections, Projections::Latent(latent) if latent.kv_norm.epsilon != stated);
        layers.iter().filter_map(Layer::attention).any(differs).then_some(stated)
    }

    pub fn text(&self) -> &TextSource {
        &self.text
    }

    pub fn description(&self) -> Description {
        Description { architecture: self.architecture.clone(), text: self.text.clone() }
    }

    pub fn info(&self) -> &ModelInfo {
        &self.architecture.info
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The tokens that end a generation.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}

/// Reads the routers' biases and factors now, because routing runs on the host whatever the backend.
fn read_routing_rules(architecture: &mut Architecture, tensors: &[MappedTensor]) -> Result<()> {
    let read = |weight: &Option<Weight>| {
        let Some(tensor) = weight.as_ref().map(|weight| &tensors[weight.tensor]) else { return Ok(Arc::default()) };
        let values: Arc<[f32]> = tensor.all().to_f32().into();
        ensure!(values.iter().all(|value| value.is_finite()), "tensor {} holds NaN or infinity", tensor.name);
        Ok(values)
    };
    for block in architecture.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
        if let Operator::Moe(moe) = &mut block.operator {
            (moe.rule.bias, moe.rule.expert_scales) = (read(&moe.bias)?, read(&moe.expert_scales)?);
        }
    }
    Ok(())
}

/// Applies the divisors of RoPE's frequencies now, because the angles are computed on the host too.
fn read_rope_divisors(architecture: &mut Architecture, tensors: &[MappedTensor]) -> Result<()> {
    for rope in &mut architecture.ropes {
        let Some(tensor) = rope.divisors.as_ref().map(|weight| &tensors[weight.tensor]) else { continue };
        let divisors = tensor.all().to_f32();
        ensure!(divisors.iter().all(|&divisor| divisor > 0.0), "tensor {} must hold positive numbers", tensor.name);
        rope.divide_frequencies(&divisors);
    }
    Ok(())
}

/// Reads the end-of-sequence token ids. As in transformers, the generation config replaces the model's config where
/// there is one.
fn end_tokens(folder: &Path, config: &Config) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Ids {
        One(u32),
        Many(Vec<u32>),
    }
    let generation = Config::read(&folder.join(GENERATION_FILE))?;
    let (file, source) = generation.as_ref().map_or((CONFIG_FILE, config), |generation| (GENERATION_FILE, generation));
    Ok(match source.optional("eos_token_id").with_context(|| folder.join(file).display().to_string())? {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
    })
}
