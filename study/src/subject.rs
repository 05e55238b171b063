//! The model under study, with its tokenizer and what the record says about it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use kengine_engine::{
    ChatTemplate, Checkpoint, Identity, Inspection, Lens, Model, ModelInfo, TextSource, Tokenizer, hub,
};
use kengine_host::ModelView;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::reporter::DownloadProgress;
use crate::{Device, ModelSettings, Placement, Precisions, Reporter};

/// The key-value caches of the passes in flight may always take this much.
const MIN_CACHE_BUDGET: usize = 256 << 20;

/// What an earlier run's record says about its model.
#[derive(Deserialize)]
pub(crate) struct ModelRecord {
    name: String,
    revision: Option<String>,
    config_sha256: String,
    weights_fingerprint: String,
}

impl ModelRecord {
    /// A `--model` that gives the same revision.
    pub fn locator(&self) -> String {
        match &self.revision {
            Some(revision) => format!("{}@{revision}", self.name.split_once('@').map_or(&*self.name, |(id, _)| id)),
            // A folder that is gone must not be taken for a hub id.
            None if Path::new(&self.name).exists() => self.name.clone(),
            None => Path::new(".").join(&self.name).display().to_string(),
        }
    }

    pub fn is_of(&self, Subject { identity, .. }: &Subject) -> bool {
        self.config_sha256 == identity.config_sha256 && self.weights_fingerprint == identity.weights_fingerprint
    }
}

pub fn inspect_model(name: &str, reporter: &dyn Reporter) -> Result<Inspection> {
    kengine_engine::inspect(name, &mut DownloadProgress(reporter))
}

pub(crate) struct Subject {
    pub settings: ModelSettings,
    pub model: Box<dyn Model>,
    pub view: ModelView,
    pub path: PathBuf,
    text: TextSource,
    pub identity: Identity,
    pub end_tokens: Vec<u32>,
    revision: Option<String>,
    /// Read on first use, so that a template that we cannot parse stops only those who need it.
    template: OnceCell<Option<ChatTemplate>>,
}

impl Subject {
    pub fn open(settings: &ModelSettings, reporter: &dyn Reporter) -> Result<Self> {
        Self::open_edited(settings, reporter, Ok)
    }

    pub fn open_edited(
        settings: &ModelSettings,
        reporter: &dyn Reporter,
        edit: impl FnOnce(Checkpoint) -> Result<Checkpoint>,
    ) -> Result<Self> {
        settings.placement.device.check()?;
        let hub::Located { path, revision } = hub::locate(&settings.name, &mut DownloadProgress(reporter))?;
        let checkpoint = edit(Checkpoint::open(&path)?)?;
        Ok(Self {
            settings: settings.clone(),
            view: ModelView {
                info: checkpoint.info().clone(),
                tokenizer: checkpoint.text().tokenizer()?.map(Arc::new),
                lens: Arc::new(Lens::new(&checkpoint, settings.placement)),
            },
            identity: checkpoint.identity().clone(),
            end_tokens: checkpoint.end_tokens().to_vec(),
            text: checkpoint.text().clone(),
            model: settings.placement.load(checkpoint)?,
            path,
            revision,
            template: OnceCell::new(),
        })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.view.info
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let name = &self.settings.name;
        self.view
            .tokenizer
            .as_deref()
            .with_context(|| format!("{name} has {}, so it takes only input_ids", self.text.instead_of_tokenizer()))
    }

    pub fn template(&self) -> Result<Option<&ChatTemplate>> {
        if let Some(template) = self.template.get() {
            return Ok(template.as_ref());
        }
        let template = self.text.template(self.settings.date)?;
        Ok(self.template.get_or_init(|| template).as_ref())
    }

    /// With `open_answer`, the text ends where the assistant's next message begins.
    pub fn render_chat(&self, messages: &[Json], open_answer: bool) -> Result<String> {
        self.template()?
            .with_context(|| format!("{} has no chat template", self.settings.name))?
            .render(messages, open_answer)
    }

    /// Whether two runs of a token can differ with the shape of their batches.
    pub fn is_noisy(&self) -> bool {
        !self.settings.placement.device.keeps_same_bits()
    }

    /// For a job that measures an effect.
    pub fn warn_of_rounding(&self, reporter: &dyn Reporter) {
        if self.settings.placement.precisions != Precisions::F32 {
            reporter.note("warning: bf16 rounding adds to every effect, and can outweigh one expert's. Use f32 to measure small ones");
        }
    }

    /// What the caches in flight may take together. A larger model gains more from large batches.
    pub fn cache_budget(&self) -> usize {
        MIN_CACHE_BUDGET.max(self.identity.weights_bytes / 10)
    }

    /// The fields of `run.json` that say what computed the results.
    pub fn record(&self) -> Json {
        let (info, identity) = (self.info(), &self.identity);
        let Placement { device, kernel, threads, precisions } = self.settings.placement;
        json!({
            "model": {
                "name": self.settings.name,
                "revision": self.revision,
                "family": info.family,
                "layers": info.layers,
                "expert_layers": info.expert_layers,
                "experts": info.experts,
                "top_k": info.top_k,
                "hidden_size": info.hidden_size,
                "vocab_size": info.vocab_size,
                "config_sha256": identity.config_sha256,
                "weights_fingerprint": identity.weights_fingerprint,
                "weights_bytes": identity.weights_bytes,
            },
            "precision": precisions.to_string(),
            "device": device.to_string(),
            "kernel": (device == Device::Cpu).then(|| kernel.name()),
            "threads": threads,
            "batch_tokens": self.settings.batch_tokens,
            "chat_date": self.settings.date.to_string(),
        })
    }
}
