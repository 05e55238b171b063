//! `run.json`, which says what a run was and explains the rest of its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use kengine_engine::{Device, Identity, ModelInfo, Sampling};
use kengine_host::Probe;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::Correction;
use crate::plan::{Design, Job, Plan, Rule, Shard};

/// The version of `run.json` and of everything that it lists.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// The fields of a summary that say where and how fast a job ran, and not what it found.
const CIRCUMSTANTIAL: [&str; 8] = [
    "out",
    "against",
    "resumed",
    "prefill_seconds",
    "decode_seconds",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "probe_seconds",
];

/// The contents of `run.json`. Most fields are optional, because each job has only some of them and another engine's
/// recording has few.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub format_version: Option<u32>,
    /// The version of kengine that wrote the record, or `None` if another engine wrote it.
    pub kengine_version: Option<String>,
    pub job: Job,
    #[serde(default)]
    pub finished: bool,
    pub error: Option<String>,
    pub started: Option<String>,
    /// See [`Destination`](crate::Destination) for the command and the recipe.
    #[serde(default)]
    pub command: Vec<String>,
    /// The first release stored neither the recipe nor the plan. The command line makes both from `command`.
    pub recipe: Option<Vec<String>>,
    pub plan: Option<Plan>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub corrections: BTreeSet<Correction>,
    /// What the job warned of when it read its items, such as that it left some out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub input_warnings: Vec<String>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelRecord>,
    /// The model that a score compared with, if that is another one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<ModelRecord>,
    /// The precision is text, since another engine may have one that kengine lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<String>,
    /// The type of another engine's KV cache, if it is narrower than the activations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<Device>,
    /// The kernel that ran, if the device is the CPU.
    pub kernel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_date: Option<jiff::civil::Date>,
    #[serde(default)]
    pub probes: Vec<ProbeRecord>,
    /// The engine that made a recording.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,

    // The next four fields repeat parts of the plan, where the first release's readers look for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scoring: Option<Scoring>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Design>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Rule>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub corpus_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged: Option<Merged>,
    /// A digest of all that the saved progress depends on. Only a job that can resume has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    /// The files and folders that the job writes at the top level.
    #[serde(default)]
    pub outputs: Vec<String>,
    /// The summary is kept as it was written, so that a rerun can compare it with a later version's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Json>,
}

impl RunRecord {
    /// Returns the record of a job that begins now.
    pub fn new(plan: Plan) -> Self {
        let (mut generation, mut scoring, mut sweep, mut rule) = (None, None, None, None);
        match &plan {
            Plan::Run(plan) => {
                let decoding = Decoding::Sampled(plan.sampling);
                generation =
                    Some(Generation { max_tokens: Some(plan.max_tokens), ignore_eos: plan.ignore_eos, decoding });
            }
            Plan::Record(plan) => {
                let decoding = Decoding::Greedy { follow: plan.followed().map(|path| path.display().to_string()) };
                generation = Some(Generation { max_tokens: plan.max_tokens, ignore_eos: plan.ignores_eos(), decoding });
            }
            Plan::Score(plan) => scoring = Some(Scoring { by: plan.by.clone(), seed: plan.seed }),
            Plan::Sweep(plan) => sweep = Some(plan.design.clone()),
            Plan::Compare(plan) => rule = Some(plan.rule.clone()),
            Plan::Explain(plan) => rule = Some(plan.comparison.rule.clone()),
            Plan::Prune(_) | Plan::Patch(_) => {}
        }
        Self {
            format_version: Some(FORMAT_VERSION),
            kengine_version: Some(env!("CARGO_PKG_VERSION").into()),
            job: plan.job(),
            finished: false,
            error: None,
            started: Some(jiff::Timestamp::now().strftime("%FT%TZ").to_string()),
            command: Vec::new(),
            recipe: None,
            model: None,
            against: None,
            precision: plan.model().map(|model| model.precision.to_string()),
            device: plan.model().map(|model| model.device),
            kv_cache: None,
            kernel: None,
            threads: None,
            batch_tokens: plan.model().map(|model| model.batch_tokens),
            chat_date: plan.model().map(|model| model.date),
            probes: Vec::new(),
            engine: (plan.job() == Job::Record).then(|| "kengine".into()),
            generation,
            scoring,
            sweep,
            rule,
            corpus_sha256: None,
            shard: None,
            merged: None,
            fingerprint: None,
            outputs: Vec::new(),
            summary: None,
            plan: Some(plan),
            corrections: BTreeSet::new(),
            input_warnings: Vec::new(),
        }
    }

    /// Reads the summary as a type that names the fields that the caller needs.
    pub fn summary_as<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        T::deserialize(self.summary.as_ref().context("the record has no summary")?)
            .context("the record's summary is damaged")
    }

    /// Returns the summary without the fields that only say where and how fast the job ran.
    pub fn findings(&self) -> Json {
        fn of(summary: &Json) -> Json {
            let fields =
                summary.as_object().into_iter().flatten().filter(|(key, _)| !CIRCUMSTANTIAL.contains(&&key[..]));
            fields
                .map(|(key, value)| (key.clone(), if key == "comparison" { of(value) } else { value.clone() }))
                .collect()
        }
        of(self.summary.as_ref().unwrap_or(&Json::Null))
    }

    /// Whether the run gives the same bits on every machine.
    pub fn is_exact(&self) -> bool {
        self.device == Some(Device::Cpu) && self.precision.as_deref() == Some("f32")
    }
}

/// The model that a run used. Another engine's recording may leave out any field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModelRecord {
    pub name: Option<String>,
    pub revision: Option<String>,
    pub family: Option<String>,
    pub layers: Option<usize>,
    pub expert_layers: Option<Vec<usize>>,
    pub experts: Option<usize>,
    pub top_k: Option<usize>,
    pub hidden_size: Option<usize>,
    pub vocab_size: Option<usize>,
    pub config_sha256: Option<String>,
    pub weights_fingerprint: Option<String>,
    pub weights_bytes: Option<usize>,
}

impl ModelRecord {
    pub fn new(name: &str, revision: Option<&str>, info: &ModelInfo, identity: &Identity) -> Self {
        Self {
            name: Some(name.into()),
            revision: revision.map(str::to_owned),
            family: Some(info.family.clone()),
            layers: Some(info.layers),
            expert_layers: Some(info.expert_layers.clone()),
            experts: Some(info.experts),
            top_k: Some(info.top_k),
            hidden_size: Some(info.hidden_size),
            vocab_size: Some(info.vocab_size),
            config_sha256: Some(identity.config_sha256.clone()),
            weights_fingerprint: Some(identity.weights_fingerprint.clone()),
            weights_bytes: Some(identity.weights_bytes),
        }
    }

    /// Returns a name for the model that leads to the same revision when it is loaded again.
    pub fn locator(&self) -> Option<String> {
        let name = self.name.as_deref()?;
        Some(match &self.revision {
            Some(revision) => format!("{}@{revision}", name.split_once('@').map_or(name, |(id, _)| id)),
            // kengine records the revision of every model from the hub, so this is a path, even if it is gone.
            None if self.config_sha256.is_some() && !Path::new(name).exists() => {
                Path::new(".").join(name).display().to_string()
            }
            None => name.to_owned(),
        })
    }

    pub fn is_same_model(&self, other: &Self) -> bool {
        self.weights_fingerprint.is_some()
            && (&self.config_sha256, &self.weights_fingerprint) == (&other.config_sha256, &other.weights_fingerprint)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeRecord {
    /// The probe's name in this run, which may be an alias.
    pub name: String,
    pub declared_name: String,
    pub version: String,
    /// The path as the user gave it, or `None` for a built-in probe.
    pub file: Option<String>,
    pub sha256: String,
    pub writes: bool,
    /// Whether the probe was a Python object with no sandbox. The run folder then has no copy of it, nor a digest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_process: bool,
    /// Every option's value. A file is given as `{"file": NAME, "sha256": DIGEST}`.
    pub options: Map<String, Json>,
}

impl ProbeRecord {
    pub fn new(probe: &Probe) -> Result<Self> {
        let manifest = probe.manifest();
        Ok(Self {
            name: probe.name().to_owned(),
            declared_name: manifest.name.clone(),
            version: manifest.version.clone(),
            file: probe.file.clone(),
            sha256: probe.sha256.clone(),
            writes: manifest.writes(),
            in_process: probe.is_in_process(),
            options: probe.options_json()?,
        })
    }

    /// Whether this is kengine's built-in probe `declared_name`. If so, `self.name` is safe as a part of a path.
    pub fn is_built_in(&self, declared_name: &str) -> bool {
        self.declared_name == declared_name && self.file.is_none() && kengine_host::check_probe_name(&self.name).is_ok()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Generation {
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    #[serde(flatten)]
    pub decoding: Decoding,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Decoding {
    Sampled(Sampling),
    /// A recording decodes greedily, and may follow another run's tokens.
    Greedy {
        follow: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scoring {
    pub by: Vec<String>,
    pub seed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardRecord {
    pub format_version: u32,
    #[serde(flatten)]
    pub shard: Shard,
    /// The labels that figures are wanted for.
    pub by: Vec<String>,
    pub items_sha256: String,
    /// Each file's size in bytes. Shards are copied between machines, and a truncated CSV or JSON Lines table would
    /// still parse.
    #[serde(default)]
    pub files: BTreeMap<String, u64>,
}

impl ShardRecord {
    /// The version of all that is in [`SHARD_FOLDER`](crate::names::SHARD_FOLDER).
    pub const FORMAT_VERSION: u32 = 1;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merged {
    /// The command of the merge itself.
    pub command: Vec<String>,
    pub shards: usize,
}
