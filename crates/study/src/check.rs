//! `kengine probe check`: tries probes on a small model, and compares the runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kengine_base::Silent;
use kengine_engine::Sampling;
use kengine_host::{Discard, ProbeSet};
use kengine_store::names::LOG_FILE;
use kengine_store::plan::{Input, InputSource, ModelPlan, ProbePlan, RunPlan, ScorePlan};
use kengine_store::{Destination, Format, Guard, files_under};
use safetensors::SafeTensors;
use serde::Serialize;
use serde_json::json;

use crate::{Session, probes, run, score};

/// The alias of the `stage-dump` probe that records the logits, after the probes under test have run.
const WITNESS: &str = "kengine-check";

const PROMPT_LENGTHS: [usize; 4] = [9, 4, 13, 6];
const GENERATED: usize = 8;
const SHOWN_LOG_LINES: usize = 10;
const WHOLE_BATCH: usize = 512;

#[derive(Clone, Debug)]
pub struct Plan {
    pub probes: ProbePlan,
    pub model: ModelPlan,
    /// Whether the user named the model. If not, the small built-in model is used.
    pub names_model: bool,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub passed: bool,
    pub probes: Vec<String>,
    /// Whether any of the probes may write to the model's values.
    pub writes: bool,
    /// Whether the logits are those of a run with no probe.
    pub inert: bool,
    pub repeats: bool,
    pub independent_of_batching: bool,
    /// The outputs that differ between two equal runs.
    pub unrepeated: Vec<String>,
    /// The outputs that differ between batch sizes.
    pub batch_dependent: Vec<String>,
    /// The time in the hooks that are lent rows, with one token a step. The next field is the same time in batches.
    pub microseconds_per_token: f64,
    pub microseconds_per_batched_token: f64,
}

struct Trial {
    /// The contents of each output file, by its path.
    outputs: BTreeMap<String, Vec<u8>>,
    microseconds_per_token: f64,
}

impl Trial {
    /// With `scores` the items are scored, since only that gives gradients. Otherwise the model continues them.
    fn run(
        session: &Session,
        model: &ModelPlan,
        mut probes: ProbePlan,
        batch_tokens: usize,
        scores: bool,
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        probes.probes.push(format!("{WITNESS}=stage-dump"));
        probes.options.push(format!("{WITNESS}.stages=logits"));
        let item = |(item, length): (usize, usize)| {
            let tokens: Vec<usize> = (0..length).map(|position| (7 * item + 11 * position) % 50).collect();
            json!({"input_ids": tokens, "label": (["a", "b"][item % 2])})
        };
        let items = PROMPT_LENGTHS.into_iter().enumerate().map(item).collect();
        let (model, format) = (ModelPlan { batch_tokens, ..model.clone() }, Format::Jsonl);
        let input = Input::plain(InputSource::Values { name: "the check's input".into(), items });
        let destination = Destination { out: Some(folder.path().into()), ..Destination::default() };
        let (probe_seconds, max_tokens) = if scores {
            let plan = ScorePlan {
                model,
                input,
                probes,
                format,
                by: Vec::new(),
                seed: 0,
                shard: None,
                against: None,
                probed_only: false,
                kl_base: None,
            };
            (score::score(session, &plan, &destination)?.probe_seconds, 0)
        } else {
            let (max_tokens, sampling) = (GENERATED, Sampling::GREEDY);
            let plan = RunPlan {
                model,
                input,
                probes,
                format,
                max_tokens,
                needs_room: true,
                ignore_eos: true,
                sampling,
                stop: Vec::new(),
            };
            (run::run(session, &plan, &destination, None)?.probe_seconds, max_tokens)
        };
        let seconds: f64 = probe_seconds.iter().filter(|(name, _)| *name != WITNESS).map(|(_, seconds)| seconds).sum();
        let rows: usize = PROMPT_LENGTHS.iter().map(|length| length + max_tokens - 1).sum();

        let mut outputs = BTreeMap::new();
        for name in probe_seconds.keys().map(String::as_str).chain([LOG_FILE]) {
            for path in files_under(folder.path(), Path::new(name))? {
                let shown = if name == WITNESS { "the logits".into() } else { path.display().to_string() };
                outputs.insert(shown, fs::read(folder.path().join(path))?);
            }
        }
        Ok(Self { outputs, microseconds_per_token: 1e6 * seconds / rows as f64 })
    }

    fn differences(&self, other: &Self, are_same: fn(&[u8], &[u8]) -> bool) -> Vec<String> {
        let names = self.outputs.keys().chain(other.outputs.keys().filter(|name| !self.outputs.contains_key(*name)));
        let differs = |name: &&String| {
            !self.outputs.get(*name).zip(other.outputs.get(*name)).is_some_and(|(a, b)| are_same(a, b))
        };
        names.filter(differs).cloned().collect()
    }
}

/// Whether two files have the same rows in any order. Batching may reorder a table's lines or a tensor's rows.
fn have_same_rows(ours: &[u8], theirs: &[u8]) -> bool {
    let [ours, theirs] = [ours, theirs].map(|bytes| {
        let mut rows: Vec<(String, &[u8])> = Vec::new();
        match SafeTensors::deserialize(bytes) {
            Ok(file) => {
                for (name, tensor) in file.tensors() {
                    let row_bytes = tensor.data().len() / tensor.shape().first().map_or(1, |&rows| rows.max(1));
                    rows.extend(tensor.data().chunks(row_bytes.max(1)).map(|row| (name.clone(), row)));
                }
            }
            Err(_) => rows.extend(bytes.split(|&byte| byte == b'\n').map(|line| (String::new(), line))),
        }
        rows.sort_unstable();
        rows
    });
    ours == theirs
}

pub fn check(session: &Session, plan: &Plan) -> Result<Summary> {
    let loaded = probes::load(session, &Guard::default(), &plan.probes, &[])?;
    let (sample, mut model) = (tempfile::tempdir()?, plan.model.clone());
    if !plan.names_model {
        kengine_engine::write_sample(sample.path())?;
        model.name = sample.path().display().to_string();
    }
    // The model is loaded here so that a download shows its progress.
    let view = session.load(&model)?.view;
    let scores = !ProbeSet::start(&loaded, &view, |_| Box::new(Discard))?.losses().is_empty();
    // The probes' log lines would otherwise come once for each run.
    let quiet = &session.with_reporter(Arc::new(Silent));
    let none = ProbePlan { probes: Vec::new(), options: Vec::new(), ..plan.probes.clone() };
    let trial = |batch_tokens: usize| Trial::run(quiet, &model, plan.probes.clone(), batch_tokens, scores);
    let (plain, first, again, single) =
        (Trial::run(quiet, &model, none, WHOLE_BATCH, scores)?, trial(WHOLE_BATCH)?, trial(WHOLE_BATCH)?, trial(1)?);

    let log = first.outputs.get(LOG_FILE).map(|log| String::from_utf8_lossy(log)).unwrap_or_default();
    log.lines().take(SHOWN_LOG_LINES).for_each(|line| session.reporter.note(line));
    let writes = loaded.iter().any(|probe| probe.manifest().writes());
    let inert = plain.outputs.iter().all(|(name, logits)| first.outputs.get(name) == Some(logits));
    let unrepeated = first.differences(&again, |a, b| a == b);
    let mut batch_dependent = first.differences(&single, have_same_rows);
    // The log may depend on the batching, since it is for people and may well mention each call of a hook.
    batch_dependent.retain(|name| name != LOG_FILE);
    Ok(Summary {
        passed: (writes || inert) && unrepeated.is_empty() && batch_dependent.is_empty(),
        probes: loaded.iter().map(|probe| probe.name().to_owned()).collect(),
        writes,
        inert,
        repeats: unrepeated.is_empty(),
        independent_of_batching: batch_dependent.is_empty(),
        unrepeated,
        batch_dependent,
        microseconds_per_token: single.microseconds_per_token,
        microseconds_per_batched_token: again.microseconds_per_token,
    })
}
