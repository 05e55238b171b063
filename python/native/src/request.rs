//! What Python asks of a session. A job comes as the words of its command, so that both front ends share every default
//! and check, and a run folder shows a command that repeats it.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use kengine::{ParsedJob, open_run};
use kengine_base::replace_non_finite;
use kengine_engine::Tokenizer;
use kengine_host::Limits;
use kengine_store::plan::{Input, InputSource, Plan, PrunePlan};
use kengine_store::{Destination, to_json};
use kengine_study::rerun::Overrides;
use kengine_study::{
    LoadedModel, Session, compare, explain, merge, patch, prune, record, rerun, run, score, sweep, trace,
};
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Load {
        words: Vec<String>,
    },
    Chat {
        words: Vec<String>,
        messages: Vec<Json>,
        variables: Map<String, Json>,
        open_answer: bool,
    },
    /// `items` stand in for the file that the words name.
    Job {
        words: Vec<String>,
        items: Option<Vec<Json>>,
    },
    Trace {
        words: Vec<String>,
        item: Json,
        is_scored: bool,
        folder: PathBuf,
    },
    Merge {
        shards: Vec<PathBuf>,
        model: Option<String>,
        destination: Destination,
    },
    Rerun {
        folder: PathBuf,
        model: Option<String>,
        destination: Destination,
    },
}

/// The parser's messages name flags, which are keyword arguments here.
fn parse_job(words: &[String]) -> Result<ParsedJob> {
    static FLAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"'?\B--([a-z][a-z-]*)( <[^>]*>)?'?").expect("the pattern is valid"));
    let keyword = |found: &Captures| format!("`{}`", found[1].replace('-', "_"));
    kengine::parse_job(words).map_err(|error| anyhow!(FLAG.replace_all(&format!("{error:#}"), keyword).into_owned()))
}

fn load(session: &Session, words: &[String]) -> Result<LoadedModel> {
    session.load(parse_job(words)?.plan.model().context("the job has no model")?)
}

fn planned(words: &[String], items: Option<Vec<Json>>) -> Result<ParsedJob> {
    let mut job = parse_job(words)?;
    let input: Option<&mut Input> = match &mut job.plan {
        Plan::Prune(PrunePlan { held_out, .. }) => held_out.as_mut(),
        plan => plan.input_mut(),
    };
    if let Some((input, items)) = input.zip(items) {
        input.sources[0].contents = InputSource::Values { name: "the input".into(), items };
    }
    Ok(job)
}

impl Request {
    /// NaN is a missing value, as in data frames.
    pub fn parse(json: &str) -> Result<Self> {
        let json = replace_non_finite(json, |word| if word == "NaN" { "null".into() } else { format!("\"{word}\"") });
        serde_json::from_str(&json).context("a text is not valid Unicode, or an item is nested too deeply")
    }

    pub fn answer(self, session: &Session, tokenizer: &OnceLock<Arc<Tokenizer>>) -> Result<Json> {
        match self {
            Self::Load { words } => {
                let model = load(session, &words)?;
                model.shared_tokenizer().inspect(|own| _ = tokenizer.set(own.clone()));
                Ok(facts(&model))
            }
            Self::Chat { words, messages, variables, open_answer } => {
                Ok(load(session, &words)?.encoder().template()?.render(&messages, &variables, open_answer)?.into())
            }
            Self::Job { words, items } => run_job(session, planned(&words, items)?),
            Self::Trace { words, item, is_scored, folder } => {
                let Plan::Score(plan) = planned(&words, Some(vec![item]))?.plan else {
                    bail!("a trace is planned as a score")
                };
                to_json(&trace::trace(session, &plan, is_scored, &folder)?)
            }
            Self::Merge { shards, model, destination } => {
                let shards: Vec<_> = shards.iter().map(|shard| open_run(shard)).collect::<Result<_>>()?;
                merge::merge(session, &shards, model.as_deref(), &destination).map(|_| Json::Null)
            }
            Self::Rerun { folder, model, destination } => {
                let overrides = Overrides { model, kernel: None, limits: Limits::DEFAULT };
                to_json(&rerun::rerun(session, &open_run(&folder)?, &overrides, &destination)?)
            }
        }
    }
}

fn facts(model: &LoadedModel) -> Json {
    let info = model.info();
    json!({
        "family": info.family,
        "layers": info.layers,
        "expert_layers": info.expert_layers,
        "experts": info.experts,
        "top_k": info.top_k,
        "hidden_size": info.hidden_size,
        "vocab_size": info.vocab_size,
        "context_length": info.context_length,
        "stages": Vec::from_iter(info.stages.iter().map(|stage| stage.name())),
        "bos_token": model.tokenizer().and_then(Tokenizer::bos),
        "eos_token": model.tokenizer().and_then(Tokenizer::eos),
    })
}

/// The results are read from the run folder, so the answer is empty.
fn run_job(session: &Session, ParsedJob { plan, destination, .. }: ParsedJob) -> Result<Json> {
    let destination = &destination;
    match &plan {
        Plan::Run(plan) => run::run(session, plan, destination, None).map(drop),
        Plan::Score(plan) => score::score(session, plan, destination).map(drop),
        Plan::Sweep(plan) => sweep::sweep(session, plan, destination).map(drop),
        Plan::Patch(plan) => patch::patch(session, plan, destination).map(drop),
        Plan::Record(plan) => record::record(session, plan, destination).map(drop),
        Plan::Compare(plan) => compare::compare(session, plan, destination).map(drop),
        Plan::Explain(plan) => explain::explain(session, plan, destination).map(drop),
        Plan::Prune(plan) => prune::prune(session, plan, destination).map(drop),
    }
    .map(|()| Json::Null)
}
