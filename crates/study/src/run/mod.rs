//! `kengine run`: generates from each item, with the probes on.

mod expert_load;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kengine_base::setting::STOP;
use kengine_corpus::Purpose;
use kengine_engine::TextStream;
use kengine_host::ProbeSet;
use kengine_store::names::GENERATIONS_FILE;
use kengine_store::plan::{Plan, RunPlan};
use kengine_store::{Destination, Guard, ProbeFolders, RunFolder, Words};
use serde::Serialize;

pub use crate::generator::Speed;
pub use expert_load::LayerLoad;

use crate::Session;
use crate::generator::{Event, Generator, refuse_gradients};
use crate::job::{Outline, Prepared};
use crate::passes::{PassRow, write_items};
use expert_load::ExpertLoad;

/// A text sink is shown the generated text: piece by piece for a single item, and otherwise item by item.
pub trait TextSink {
    fn piece(&mut self, text: &str);
    fn answer(&mut self, id: &str, text: &str);
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub items: u32,
    /// The number of items that reached the token limit before an EOS token.
    pub cut_short: u32,
    #[serde(flatten)]
    pub speed: Speed,
    /// The seconds that each probe spent in the hooks that are lent rows.
    pub probe_seconds: BTreeMap<String, f64>,
    /// The answer, if there is one item and a tokenizer.
    pub text: Option<String>,
    /// The experts' load, from the first `route-dump` probe, if the run has one.
    pub expert_load: Option<Vec<LayerLoad>>,
}

pub(crate) fn purpose(plan: &RunPlan) -> Purpose {
    Purpose::Generate { room: if plan.needs_room { plan.max_tokens } else { plan.max_tokens.min(1) } }
}

pub fn run(
    session: &Session,
    plan: &RunPlan,
    destination: &Destination,
    sink: Option<&mut dyn TextSink>,
) -> Result<Summary> {
    plan.sampling.check()?;
    ensure!(!plan.stop.contains(&String::new()), "{STOP} is empty");
    let outline = Outline {
        model: &plan.model,
        input: &plan.input,
        probes: &plan.probes,
        own_probes: &[],
        purpose: purpose(plan),
        format: plan.format,
        files: vec![GENERATIONS_FILE.into()],
    };
    let guard = Guard::default();
    let job = Prepared::new(session, &guard, destination, outline)?;
    refuse_gradients(&job.losses)?;
    ensure!(plan.stop.is_empty() || job.model.tokenizer().is_some(), "{STOP} needs a tokenizer");
    let record = job.record(Plan::Run(plan.clone()))?;
    job.run(session, &guard, destination, record, |job, folder| generate(session, job, plan, folder, sink))
}

fn generate(
    session: &Session,
    job: Prepared,
    plan: &RunPlan,
    folder: &RunFolder,
    mut sink: Option<&mut dyn TextSink>,
) -> Result<Summary> {
    let Prepared { model, probes, mut corpus, .. } = job;
    write_items(folder, &mut corpus)?;
    let mut passes = PassRow::table(folder)?;
    let mut generations = folder.file(GENERATIONS_FILE)?;
    let (folders, mut load) = (ProbeFolders::new(folder, &session.reporter), ExpertLoad::new(model.info()));
    let mut hooks = ProbeSet::start(&probes, &model.view, |probe| load.tap(probe, folders.outputs(probe)))?;

    let (items, tokenizer, reporter) = (corpus.len(), model.tokenizer(), session.reporter());
    let (mut stream, mut only_text, mut cut_short) = (TextStream::default(), None, 0);
    let mut used = corpus.tokens()?;
    let on_event = |event: Event| {
        let (Event::Grew(draft) | Event::Finished(draft)) = event;
        let (_, generated) = draft.tokens();
        let is_last = matches!(event, Event::Finished(_));
        if let (1, Some(tokenizer), Some(sink)) = (items, tokenizer, &mut sink) {
            // From its first token on, the streamed answer is its own sign of progress.
            reporter.task_ends();
            sink.piece(&stream.advance(tokenizer, generated, is_last)?);
        }
        if !is_last {
            return Ok(());
        }
        let text = tokenizer.map(|tokenizer| tokenizer.decode(generated)).transpose()?;
        draft.line(text.as_deref()).write(&mut generations)?;
        used.extend(generated);
        cut_short += u32::from(draft.ending.is_none());
        match (text, &mut sink) {
            (Some(text), _) if items == 1 => only_text = Some(text),
            (text, Some(sink)) => sink.answer(&draft.item.id_text(), &text.unwrap_or_else(|| format!("{generated:?}"))),
            (_, None) => {}
        }
        passes.push(&PassRow::new(&draft.pass, &draft.item, 0))
    };
    let RunPlan { max_tokens, ignore_eos, sampling, .. } = *plan;
    let generator = Generator {
        model: &model,
        probes: &probes,
        hooks: &mut hooks,
        max_tokens,
        ignore_eos,
        sampling,
        stop: &plan.stop,
        first_pass: 0,
        reporter,
    };
    let speed = generator.run(&mut corpus, on_event)?;
    let probe_seconds = probes.iter().map(|probe| probe.name().to_owned()).zip(hooks.seconds()).collect();
    hooks.finish()?;
    passes.close()?;
    Words::of(tokenizer, used).write(folder)?;
    let out = folder.path().display().to_string();
    Ok(Summary { out, items, cut_short, speed, probe_seconds, text: only_text, expert_load: load.by_layer() })
}
