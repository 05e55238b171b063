//! `kengine record`: a greedy run, or a walk on another run's tokens, saved by `stage-dump` and `route-dump`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{GOLDENS, MAX_TOKENS};
use kengine_base::{Classify, ErrorKind, Unit};
use kengine_corpus::Purpose;
use kengine_engine::Sampling;
use kengine_host::{PassKind, ProbeSet};
use kengine_recording::goldens::{self, Golden};
use kengine_recording::{Hints, Run, Source, StageId, Trace, Walk};
use kengine_store::names::GENERATIONS_FILE;
use kengine_store::plan::{Input, InputSource, Plan, RecordPlan, Tokens};
use kengine_store::{Destination, Guard, OutputFile, ProbeFolders, RunFolder, Sequence, Words};
use serde::Serialize;
use serde_json::json;

use crate::generator::{Event, Generator, refuse_gradients};
use crate::job::{Outline, Prepared};
use crate::locate::Located;
use crate::measure::Walker;
use crate::passes::{PassRow, write_items};
use crate::probes::OwnProbe;
use crate::{LoadedModel, Session};

/// A recording has this many probes of its own, after the user's.
const OWN_PROBES: usize = 2;

const NO_BOS: &str = "warning: the model names no BOS, so each chunk begins with its stored token. That is wrong if \
    llama.cpp put a BOS there";

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub out: String,
    pub items: u32,
    /// The number of positions whose logits are recorded.
    pub decode_positions: usize,
    /// The number of the free run's tokens that differ from the followed tokens.
    pub free_divergences: Option<usize>,
    /// The free run's answer, if there is one item and a tokenizer.
    pub text: Option<String>,
}

pub(crate) fn purpose(plan: &RecordPlan) -> Purpose {
    if plan.follows() { Purpose::Score } else { Purpose::Generate { room: plan.max_tokens.unwrap_or_default() } }
}

pub fn record(session: &Session, plan: &RecordPlan, destination: &Destination) -> Result<Summary> {
    ensure!(plan.max_tokens.map_or(plan.follows(), |count| count > 0), "{MAX_TOKENS} must be 1 or more");
    let (guard, mut followed) = (Guard::default(), None);
    let input = match &plan.tokens {
        Tokens::Own(input) | Tokens::Given(input) => input.clone(),
        Tokens::Followed(path) => {
            guard.reads_run("followed run", path)?;
            let run = followed.insert(Run::open(path, Hints::default())?);
            if run.source == Source::KlBase {
                let model = Located::find(&plan.model.name, session.reporter()).classify(ErrorKind::Model)?;
                match model.text().bos()? {
                    Some(bos) => run.restore_bos(bos),
                    None => session.reporter().note(NO_BOS),
                }
            }
            followed_items(run, plan.max_tokens)?
        }
    };
    let has_no_free_run = |run: &Run| plan.goldens.is_none() && run.walks.values().all(|walk| walk.generated.is_none());
    let plan =
        &RecordPlan { walks_only: plan.walks_only || followed.as_ref().is_some_and(has_no_free_run), ..plan.clone() };
    let goldens = plan.goldens.as_deref().map(|path| claim_goldens(&guard, path, destination));
    let goldens = goldens.transpose().context(GOLDENS)?;

    let mut stage_options = vec![("whole", "true".into()), ("stages", "all,logits".into())];
    stage_options.extend(plan.whole_layers.clone().map(|layers| ("whole-layers", layers)));
    let own_probes: &[OwnProbe; OWN_PROBES] = &[
        OwnProbe { name: "stage-dump", options: stage_options },
        OwnProbe { name: "route-dump", options: vec![("whole", "true".into())] },
    ];
    let (files, format, purpose) = (vec![GENERATIONS_FILE.into()], plan.format, purpose(plan));
    let outline =
        Outline { model: &plan.model, input: &input, probes: &plan.probes, own_probes, purpose, format, files };
    let job = Prepared::new(session, &guard, destination, outline)?;
    refuse_gradients(&job.losses)?;
    if let Some(run) = &followed {
        let vocabulary = job.model.info().vocab_size;
        if let Some(theirs) = run.shape.vocab_size.filter(|&theirs| theirs != vocabulary) {
            bail!(
                "different shapes: {} has {theirs} tokens in its vocabulary, and the model has {vocabulary}",
                run.name
            );
        }
    }
    let record = job.record(Plan::Record(plan.clone()))?;
    job.run(session, &guard, destination, record, |job, folder| walk(session, job, plan, goldens, folder))
}

fn followed_items(run: &Run, max_tokens: Option<usize>) -> Result<Input> {
    let (name, source) = (run.name.clone(), run.source);
    ensure!(source.has_tokens(), "{name} is a {}, whose tokens cannot be followed", source.name());
    let item = |walk: &Walk| {
        let (tokens, prompt_length) = (walk.tokens.as_ref()?, walk.prompt_length?);
        let length = tokens.len().min(prompt_length.saturating_add(max_tokens.unwrap_or(usize::MAX)));
        Some(json!({"id": walk.id, "input_ids": tokens[..length], "kengine.prompt_length": prompt_length}))
    };
    let items = run.walks.values().map(item).collect::<Option<_>>().context("an item has no tokens")?;
    Ok(Input::plain(InputSource::Values { name, items }))
}

fn walk(
    session: &Session,
    job: Prepared,
    plan: &RecordPlan,
    mut goldens: Option<OutputFile>,
    folder: &RunFolder,
) -> Result<Summary> {
    let Prepared { model, probes, mut corpus, .. } = job;
    // An empty write shows before the work whether the goldens file can be written.
    goldens.as_mut().map_or(Ok(()), |file| file.write(|_| Ok(())))?;
    write_items(folder, &mut corpus)?;
    let (mut passes, mut generations) = (PassRow::table(folder)?, folder.file(GENERATIONS_FILE)?);
    let folders = ProbeFolders::new(folder, &session.reporter);
    let mut hooks = ProbeSet::start(&probes, &model.view, |probe| folders.outputs(probe))?;
    let (items, reporter) = (corpus.len(), session.reporter());

    if plan.follows() {
        reporter.task_begins("Following", Unit::Tokens, 0, corpus.predictions());
        let forced = corpus
            .items()?
            .map(|item| item.and_then(|item| Ok((item.pass(item.index, 0, PassKind::Forced, &probes)?, item))));
        let walker = Walker::new(&model, &mut hooks, reporter);
        walker.run(forced, drop, |pass, item, _| passes.push(&PassRow::new(&pass, &item, 0)))?;
        reporter.task_ends();
        // The dumps end here, because only the tokens of the free run are kept.
        hooks.split_off(probes.len() - OWN_PROBES).finish()?;
    }

    let mut summary = Summary { out: folder.path().display().to_string(), items, ..Summary::default() };
    let mut finished = Vec::new();
    let on_event = |event: Event| {
        let Event::Finished(draft) = event else { return Ok(()) };
        let (prompt, generated) = draft.tokens();
        let text = model.tokenizer().map(|tokenizer| tokenizer.decode(generated)).transpose()?;
        let mut line = draft.line(text.as_deref());
        if plan.follows() {
            let followed = *line.followed_ids.insert(&draft.item.sequences[0].tokens[prompt.len()..]);
            *summary.free_divergences.get_or_insert(0) +=
                followed.iter().zip(generated).filter(|(a, b)| a != b).count();
        }
        line.write(&mut generations)?;
        summary.decode_positions += generated.len();
        summary.text = if items == 1 { text } else { None };
        if goldens.is_some() {
            finished.push(Sequence { tokens: draft.pass.tokens.clone(), prompt_length: prompt.len() });
        }
        passes.push(&PassRow::new(&draft.pass, &draft.item, 0))
    };
    let generator = Generator {
        model: &model,
        probes: &probes,
        hooks: &mut hooks,
        // An item that is followed has its own length, and ignores this limit.
        max_tokens: plan.max_tokens.unwrap_or_default(),
        ignore_eos: plan.ignores_eos(),
        sampling: Sampling::GREEDY,
        stop: &[],
        first_pass: if plan.follows() { items } else { 0 },
        reporter,
    };
    if plan.walks_only {
        for item in corpus.items()? {
            let item = item?;
            let (prompt, followed) = item.sequences[0].tokens.split_at(item.sequences[0].prompt_length);
            writeln!(
                generations,
                "{}",
                json!({"id": item.id, "input_ids": prompt, "item": item.index, "followed_ids": followed})
            )?;
            summary.decode_positions += followed.len();
        }
    } else {
        generator.run(&mut corpus, on_event)?;
    }
    hooks.finish()?;
    passes.close()?;
    // The text of every token is kept, since a comparison may flip to any.
    Words::of(model.tokenizer(), 0..model.info().vocab_size as u32).write(folder)?;
    if let Some(file) = goldens {
        file.publish_bytes(spell_goldens(&model, folder, &finished)?.as_bytes())?;
    }
    Ok(summary)
}

fn claim_goldens(guard: &Guard, path: &Path, destination: &Destination) -> Result<OutputFile> {
    let is_in_out = destination.out.is_some() && destination.out.as_deref() == path.parent();
    let has_folder = is_in_out || path.with_file_name(".").is_dir();
    ensure!(has_folder && !path.is_dir(), "{} is a folder, or lies in none", path.display());
    OutputFile::claim_new(guard, "goldens file", path, destination.force)
}

fn spell_goldens(model: &LoadedModel, folder: &RunFolder, items: &[Sequence]) -> Result<String> {
    let golden = |(item, Sequence { tokens, prompt_length }): (usize, &Sequence)| {
        let logits = Trace::of_folder(folder.path(), item, tokens.len())?.series(&StageId::Logits.tensor())?;
        let last = logits.map(|logits| logits.at(tokens.len() as u32 - 2)).transpose()?.flatten();
        let (prompt, generated) = tokens.split_at(*prompt_length);
        let text = model.tokenizer().map(|tokenizer| tokenizer.decode(prompt)).transpose()?;
        Ok(Golden::new(text.unwrap_or_default(), prompt, generated, &last.context("the last logits are not recorded")?))
    };
    let prompts: Vec<Golden> = items.iter().enumerate().map(golden).collect::<Result<_>>()?;
    let provenance =
        format!("kengine {}, {} on {}", env!("CARGO_PKG_VERSION"), model.plan.precision, model.plan.device);
    goldens::spell(&model.plan.name, &provenance, &prompts)
}
