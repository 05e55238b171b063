//! Our own format: a run folder of the job `record`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_store::names::{GENERATIONS_FILE, RECORD_FILE};
use kengine_store::plan::Job;
use kengine_store::{Lines, RunRecord, StoredRun};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::{Rounding, Run, Shape, Source, Walk};

#[derive(Deserialize)]
struct Generation {
    id: Option<Json>,
    input_ids: Vec<u32>,
    generated_ids: Option<Vec<u32>>,
    followed_ids: Option<Vec<u32>>,
}

pub(crate) fn read(folder: &Path) -> Result<Run> {
    let mut run = Run { folder: Some(folder.to_owned()), ..Run::new(Source::Recording) };
    let record = StoredRun::open_finished(folder, Job::Record)?.record;
    let recorded_items = record.summary.as_ref().and_then(|summary| summary["items"].as_u64());
    read_record(&mut run, record).with_context(|| folder.join(RECORD_FILE).display().to_string())?;

    let path = folder.join(GENERATIONS_FILE);
    let mut lines = Lines::new(File::open(&path).with_context(|| format!("cannot open {}", path.display()))?);
    loop {
        let walk = lines.next_filled().and_then(|line| line.as_deref().map(walk).transpose());
        let Some(walk) = walk.with_context(|| format!("{}, line {}", path.display(), lines.number()))? else { break };
        run.walks.insert(run.walks.len(), walk);
    }
    ensure!(!run.walks.is_empty(), "{} holds no items", path.display());
    if let Some(items) = recorded_items {
        let found = run.walks.len();
        ensure!(items == found as u64, "{} has {found} items, but {items} were recorded", path.display());
    }
    Ok(run)
}

fn read_record(run: &mut Run, record: RunRecord) -> Result<()> {
    ensure!(record.format_version.is_some(), "it has no format_version");
    run.rounding = Some(Rounding::parse(
        record.precision.as_deref().context("it states no precision")?,
        record.kv_cache.as_deref(),
    )?);
    (run.model, run.engine) = (record.model.clone().unwrap_or_default(), record.engine.clone());
    (run.shape, run.record) = (Shape::from(&run.model), Some(record));
    Ok(())
}

fn walk(line: &str) -> Result<Walk> {
    let Generation { id, input_ids, generated_ids, followed_ids } = serde_json::from_str(line)?;
    Walk::new(id, input_ids, generated_ids, followed_ids)
}

impl Walk {
    /// The walk of a run that was given all its tokens.
    pub(crate) fn given(tokens: Vec<u32>, prompt_length: usize, vocabulary: usize) -> Result<Self> {
        ensure!(tokens.iter().all(|&token| (token as usize) < vocabulary), "a token is outside its vocabulary");
        Ok(Self { tokens: Some(tokens), prompt_length: Some(prompt_length), is_followed: true, ..Self::default() })
    }

    pub(crate) fn new(
        id: Option<Json>,
        prompt: Vec<u32>,
        generated: Option<Vec<u32>>,
        followed: Option<Vec<u32>>,
    ) -> Result<Self> {
        let walked =
            followed.as_ref().or(generated.as_ref()).context("it has neither generated_ids nor followed_ids")?;
        ensure!(!prompt.is_empty(), "input_ids is empty");
        ensure!(!walked.is_empty(), "no token follows the prompt");
        Ok(Self {
            id,
            prompt_length: Some(prompt.len()),
            tokens: Some([&prompt[..], walked].concat()),
            is_followed: followed.is_some(),
            generated,
            final_logits: Vec::new(),
        })
    }
}
