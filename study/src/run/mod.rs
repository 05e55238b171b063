//! `kengine run`: generates from each item, with the probes on.

mod expert_load;
mod generator;

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use kengine_host::ProbeSet;
use serde::Serialize;
use serde_json::json;

pub use expert_load::LayerLoad;
pub use generator::Speed;

use crate::folder::{ProbeFolders, RunFolder};
use crate::input::Purpose;
use crate::job::{Job, Outline};
use crate::passes::{PassTable, write_items};
use crate::report::Words;
use crate::{Input, Reporter, Sampling, Settings, Unit};
use expert_load::ExpertLoad;
pub(crate) use generator::{Event, Generator};

pub(crate) const GENERATIONS_FILE: &str = "generations.jsonl";
pub const DEFAULT_MAX_TOKENS: usize = 256;

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub input: Input,
    /// `None` is [`DEFAULT_MAX_TOKENS`], or what the context has room for if that is less.
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    pub sampling: Sampling,
}

/// Is shown the generated text: piece by piece for a single item, and otherwise item by item.
pub trait Audience {
    fn piece(&mut self, text: &str);
    fn answer(&mut self, id: &str, text: &str);
}

pub struct Unheard;

impl Audience for Unheard {
    fn piece(&mut self, _: &str) {}
    fn answer(&mut self, _: &str, _: &str) {}
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub items: u32,
    /// The items that reached the limit on tokens before an end token.
    pub cut_short: u32,
    #[serde(flatten)]
    pub speed: Speed,
    /// What each probe spent in the hooks that are lent rows.
    pub probe_seconds: BTreeMap<String, f64>,
    /// The answer, if there is one item and a tokenizer.
    pub text: Option<String>,
    /// From the first `route-dump`, if the run has one.
    pub expert_load: Option<Vec<LayerLoad>>,
}

pub fn run(plan: &Plan, reporter: &Arc<dyn Reporter>, audience: &mut dyn Audience) -> Result<Summary> {
    plan.sampling.check()?;
    let Sampling { temperature, top_k, top_p, seed } = plan.sampling;
    let outline = Outline {
        name: "run",
        purpose: Purpose::Generate { room: plan.max_tokens.unwrap_or(1) },
        own_probes: &[],
        files: &[GENERATIONS_FILE.into()],
        record: json!({"generation": {
            "max_tokens": plan.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
            "ignore_eos": plan.ignore_eos,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
        }}),
    };
    let job = Job::check(&plan.settings, &plan.input, &outline, reporter.as_ref())?;
    job.create_folder(&plan.settings, outline)?.conclude(|folder| generate(job, plan, folder, reporter, audience))
}

fn generate(
    job: Job,
    plan: &Plan,
    folder: &RunFolder,
    reporter: &Arc<dyn Reporter>,
    audience: &mut dyn Audience,
) -> Result<Summary> {
    let Job { mut subject, probes, mut corpus } = job;
    write_items(folder, &mut corpus)?;
    let mut passes = PassTable::create(folder)?;
    let mut generations = folder.file(GENERATIONS_FILE)?;
    let (folders, mut load) = (ProbeFolders::new(folder, reporter), ExpertLoad::new(subject.info()));
    let mut hooks = ProbeSet::start(&probes, &subject.view, |probe| load.tap(probe, folders.outputs(probe)))?;

    let (items, tokenizer) = (corpus.len(), subject.view.tokenizer.clone());
    let (mut stream, mut only_text, mut cut_short) = (kengine_engine::TextStream::default(), None, 0);
    let mut used = corpus.tokens()?;
    if items > 1 {
        reporter.task_begins("Generating", Unit::Items, 0, items.into());
    }
    let on_event = |event: Event| {
        let (Event::Grew(draft) | Event::Finished(draft)) = event;
        let (_, generated) = draft.tokens();
        let is_last = matches!(event, Event::Finished(_));
        if let (1, Some(tokenizer)) = (items, &tokenizer) {
            audience.piece(&stream.advance(tokenizer, generated, is_last)?);
        }
        if !is_last {
            return Ok(());
        }
        let text = tokenizer.as_ref().map(|tokenizer| tokenizer.decode(generated)).transpose()?;
        write_generation(&mut generations, &draft.line(text.as_deref()))?;
        used.extend(generated);
        cut_short += u32::from(!draft.met_end);
        match text {
            Some(text) if items == 1 => only_text = Some(text),
            text => audience.answer(&draft.item.id_text(), &text.unwrap_or_else(|| format!("{generated:?}"))),
        }
        reporter.task_reaches(u64::from(draft.item.index) + 1);
        passes.push(&draft.pass, &draft.item, 0)
    };
    let speed = Generator::new(&mut subject, plan, &probes, &mut hooks).run(corpus.items()?, on_event)?;
    reporter.task_ends();
    let probe_seconds = probes.iter().map(|probe| probe.name().to_owned()).zip(hooks.seconds()).collect();
    hooks.finish()?;
    passes.close()?;
    Words::of(tokenizer.as_deref(), used).write(folder)?;
    Ok(Summary {
        out: folder.path().display().to_string(),
        items,
        cut_short,
        speed,
        probe_seconds,
        text: only_text,
        expert_load: load.by_layer(),
    })
}

pub(crate) fn write_generation(file: &mut impl Write, line: &serde_json::Value) -> Result<()> {
    file.write_all(format!("{line}\n").as_bytes()).with_context(|| format!("cannot write {GENERATIONS_FILE}"))
}
