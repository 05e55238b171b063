//! `kengine record`: a greedy run, or a walk on another run's tokens, saved by `stage-dump` and `route-dump`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kengine_host::{PassKind, ProbeSet};
use serde::Serialize;
use serde_json::json;

use crate::folder::{ProbeFolders, RunFolder, replace};
use crate::input::Purpose;
use crate::job::{Job, Outline};
use crate::measure::Walker;
use crate::passes::{PassTable, write_items};
use crate::probes::OwnProbe;
use crate::recording::goldens::{self, Golden};
use crate::recording::{Hints, Run, Source, Spot, Trace};
use crate::report::Words;
use crate::run::{self, Event, GENERATIONS_FILE, Generator, write_generation};
use crate::subject::Subject;
use crate::{Input, InputSource, Reporter, Sampling, Settings, Unit};

pub const DEFAULT_MAX_TOKENS: usize = 32;

#[derive(Clone, Debug)]
pub enum Tokens {
    /// The model continues these items.
    Own(Input),
    /// Those of a recording or a goldens file.
    Followed(PathBuf),
    /// Those that an earlier recording followed, as its folder keeps them.
    Given(Input),
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub tokens: Tokens,
    /// `None` is [`DEFAULT_MAX_TOKENS`], or all that are followed.
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    /// The layers whose stages are saved whole, as `stage-dump` takes them. `None` is all.
    pub whole_layers: Option<String>,
    pub goldens: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub out: String,
    pub items: u32,
    /// Those whose logits are recorded.
    pub decode_positions: usize,
    /// The free run's tokens that are not the followed ones.
    pub free_divergences: Option<usize>,
    /// The free run's answer, if there is one item and a tokenizer.
    pub text: Option<String>,
}

pub fn record(plan: &Plan, reporter: &Arc<dyn Reporter>) -> Result<Summary> {
    let mut followed = None;
    let (input, purpose) = match &plan.tokens {
        Tokens::Own(input) => {
            (input.clone(), Purpose::Generate { room: plan.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS) })
        }
        Tokens::Followed(path) => {
            (followed_items(followed.insert(Run::open(path, Hints::default())?), plan.max_tokens)?, Purpose::Score)
        }
        Tokens::Given(input) => (input.clone(), Purpose::Score),
    };
    let follows = !matches!(plan.tokens, Tokens::Own(_));
    plan.goldens.as_deref().map_or(Ok(()), |path| check_goldens(path, &plan.settings))?;
    let generation = run::Plan {
        settings: plan.settings.clone(),
        input,
        max_tokens: plan.max_tokens.or(Some(DEFAULT_MAX_TOKENS)),
        ignore_eos: plan.ignore_eos || follows || plan.goldens.is_some(),
        sampling: Sampling::GREEDY,
    };
    let mut stage_options = vec![("whole", "true".into()), ("stages", "all,logits".into())];
    stage_options.extend(plan.whole_layers.clone().map(|layers| ("whole-layers", layers)));
    let dumps = [
        OwnProbe { name: "stage-dump", options: stage_options },
        OwnProbe { name: "route-dump", options: vec![("whole", "true".into())] },
    ];
    let outline = Outline {
        name: "record",
        purpose,
        own_probes: &dumps,
        files: &[GENERATIONS_FILE.into()],
        record: json!({"engine": "kengine", "generation": {
            "max_tokens": if follows { plan.max_tokens } else { generation.max_tokens },
            "ignore_eos": generation.ignore_eos,
            "follow": followed.as_ref().map(|run| &run.name),
        }}),
    };
    let job = Job::check(&plan.settings, &generation.input, &outline, reporter.as_ref())?;
    if let Some(run) = &followed {
        let vocabulary = job.subject.info().vocab_size;
        if let Some(theirs) = run.shape.vocab_size.filter(|&theirs| theirs != vocabulary) {
            bail!(
                "different shapes: {} has {theirs} tokens in its vocabulary, and the model has {vocabulary}",
                run.name
            );
        }
    }
    let users_probes = job.probes.len() - dumps.len();
    job.create_folder(&plan.settings, outline)?
        .conclude(|folder| walk(job, plan, &generation, users_probes, folder, reporter))
}

fn followed_items(run: &Run, max_tokens: Option<usize>) -> Result<Input> {
    let (name, source) = (run.name.clone(), run.source);
    ensure!(
        [Source::Recording, Source::Goldens].contains(&source),
        "{name} is a {}, whose tokens cannot be followed",
        source.name()
    );
    let line = |walk: &crate::recording::Walk| {
        let (tokens, prompt_length) = (walk.tokens.as_ref()?, walk.prompt_length?);
        let length = tokens.len().min(prompt_length.saturating_add(max_tokens.unwrap_or(usize::MAX)));
        Some(format!(
            "{}\n",
            json!({"id": walk.id, "input_ids": tokens[..length], "kengine.prompt_length": prompt_length})
        ))
    };
    let lines = run.walks.values().map(line).collect::<Option<_>>().context("an item has no tokens")?;
    Ok(Input::plain(InputSource::Derived { name, lines }))
}

fn check_goldens(path: &Path, Settings { destination, .. }: &Settings) -> Result<()> {
    let (name, parent) = (path.display(), path.with_file_name("."));
    let is_in_out = destination.out.as_ref().is_some_and(|out| Some(out.as_path()) == path.parent());
    ensure!(!path.is_dir() && (parent.is_dir() || is_in_out), "--goldens {name} is a folder, or lies in none");
    let is_own = [GENERATIONS_FILE, crate::folder::RECORD_FILE].iter().any(|own| path.ends_with(own));
    ensure!(!is_own, "--goldens {name} has the name of one of the recording's own files");
    let Ok(existing) = path.canonicalize() else { return Ok(()) };
    let is_read = destination.inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == existing));
    ensure!(!is_read, "--goldens {name} would destroy a file that this job reads");
    ensure!(destination.force, "{name} exists: add --force to replace it");
    Ok(())
}

fn walk(
    Job { mut subject, probes, mut corpus }: Job,
    plan: &Plan,
    generation: &run::Plan,
    users_probes: usize,
    folder: &RunFolder,
    reporter: &Arc<dyn Reporter>,
) -> Result<Summary> {
    write_items(folder, &mut corpus)?;
    let (mut passes, mut generations) = (PassTable::create(folder)?, folder.file(GENERATIONS_FILE)?);
    let folders = ProbeFolders::new(folder, reporter);
    let mut hooks = ProbeSet::start(&probes, &subject.view, |probe| folders.outputs(probe))?;
    let (items, follows) = (corpus.len(), !matches!(plan.tokens, Tokens::Own(_)));

    if follows {
        reporter.task_begins("Following", Unit::Work, 0, corpus.predictions());
        let forced = corpus
            .items()?
            .map(|item| item.and_then(|item| Ok((item.pass(item.index, 0, PassKind::Forced, &probes)?, item))));
        Walker {
            subject: &mut subject,
            hooks: &mut hooks,
            untouched: None,
            feeds_last: false,
            reporter: reporter.as_ref(),
        }
        .run(forced, |_, _, _| Ok(()), |pass, item, _| passes.push(&pass, &item, 0))?;
        reporter.task_ends();
        // Of the free run, only the tokens are kept.
        hooks.split_off(users_probes).finish()?;
    }

    let mut summary = Summary { out: folder.path().display().to_string(), items, ..Summary::default() };
    let (tokenizer, mut finished) = (subject.view.tokenizer.clone(), Vec::new());
    reporter.task_begins("Generating", Unit::Items, 0, items.into());
    let on_event = |event: Event| {
        let Event::Finished(draft) = event else { return Ok(()) };
        let (prompt, generated) = draft.tokens();
        let text = tokenizer.as_ref().map(|tokenizer| tokenizer.decode(generated)).transpose()?;
        let mut line = draft.line(text.as_deref());
        if follows {
            let followed = &draft.item.sequences[0].tokens[prompt.len()..];
            line["followed_ids"] = json!(followed);
            *summary.free_divergences.get_or_insert(0) +=
                followed.iter().zip(generated).filter(|(a, b)| a != b).count();
        }
        summary.decode_positions += generated.len();
        summary.text = text.filter(|_| items == 1);
        finished.extend(plan.goldens.as_ref().map(|_| (draft.pass.tokens.clone(), prompt.len())));
        reporter.task_reaches(u64::from(draft.item.index) + 1);
        write_generation(&mut generations, &line)?;
        passes.push(&draft.pass, &draft.item, 0)
    };
    let mut generator = Generator::new(&mut subject, generation, &probes, &mut hooks);
    generator.first_pass = if follows { items } else { 0 };
    generator.run(corpus.items()?, on_event)?;
    reporter.task_ends();
    hooks.finish()?;
    passes.close()?;
    // All of them, since a comparison may flip to any.
    Words::of(tokenizer.as_deref(), 0..subject.info().vocab_size as u32).write(folder)?;
    if let Some(path) = &plan.goldens {
        write_goldens(path, &subject, folder, &finished)?;
    }
    Ok(summary)
}

/// Each of `items` is all its tokens, and the length of its prompt.
fn write_goldens(path: &Path, subject: &Subject, folder: &RunFolder, items: &[(Vec<u32>, usize)]) -> Result<()> {
    let golden = |(item, (tokens, prompt_length)): (usize, &(Vec<u32>, usize))| {
        let logits = Trace::of_folder(folder.path(), item, tokens.len())?.series(&Spot::Logits.tensor())?;
        let last = logits.map(|logits| logits.at(tokens.len() as u32 - 2)).transpose()?.flatten();
        let (prompt, generated) = tokens.split_at(*prompt_length);
        let text = subject.view.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(prompt)).transpose()?;
        Ok(Golden::new(text.unwrap_or_default(), prompt, generated, &last.context("the last logits are not recorded")?))
    };
    let prompts: Vec<Golden> = items.iter().enumerate().map(golden).collect::<Result<_>>()?;
    let placement = subject.settings.placement;
    let provenance = format!("kengine {}, {} on {}", env!("CARGO_PKG_VERSION"), placement.precisions, placement.device);
    replace(path, goldens::spell(&subject.settings.name, &provenance, &prompts)?.as_bytes())
}
