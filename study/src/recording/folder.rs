//! Our own format: a run folder of the job `record`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::{Rounding, Run, Shape, Source, Walk};
use crate::folder::{RECORD_FILE, read_finished};
use crate::input::Lines;
use crate::run::GENERATIONS_FILE;

#[derive(Deserialize)]
struct Generation {
    id: Option<Json>,
    input_ids: Vec<u32>,
    generated_ids: Vec<u32>,
    followed_ids: Option<Vec<u32>>,
}

pub(super) fn read(folder: &Path) -> Result<Run> {
    let mut run = Run { folder: Some(folder.to_owned()), ..Run::new(Source::Recording) };
    run.record = read_finished(folder, "record")?;
    read_record(&mut run).with_context(|| folder.join(RECORD_FILE).display().to_string())?;

    let path = folder.join(GENERATIONS_FILE);
    let mut lines = Lines::new(File::open(&path).with_context(|| format!("cannot open {}", path.display()))?);
    loop {
        let walk = lines.next_filled().and_then(|line| line.as_deref().map(walk).transpose());
        let Some(walk) = walk.with_context(|| format!("{}, line {}", path.display(), lines.number()))? else { break };
        run.walks.insert(run.walks.len(), walk);
    }
    ensure!(!run.walks.is_empty(), "{} holds no items", path.display());
    if let Some(items) = run.record["summary"]["items"].as_u64() {
        let found = run.walks.len();
        ensure!(items == found as u64, "{} has {found} items, but {items} were recorded", path.display());
    }
    Ok(run)
}

fn read_record(run: &mut Run) -> Result<()> {
    ensure!(run.record["format_version"].is_u64(), "it has no format_version");
    run.rounding = Some(Rounding::parse(run.record["precision"].as_str().context("it states no precision")?)?);
    if run.record["model"].is_object() {
        run.shape = Shape::deserialize(&run.record["model"]).context("its model")?;
    }
    Ok(())
}

fn walk(line: &str) -> Result<Walk> {
    let Generation { id, input_ids, generated_ids, followed_ids } = serde_json::from_str(line)?;
    Walk::new(id, input_ids, generated_ids, followed_ids)
}

impl Walk {
    pub(super) fn new(
        id: Option<Json>,
        prompt: Vec<u32>,
        generated: Vec<u32>,
        followed: Option<Vec<u32>>,
    ) -> Result<Self> {
        let walked = followed.as_ref().unwrap_or(&generated);
        ensure!(!prompt.is_empty(), "input_ids is empty");
        ensure!(!walked.is_empty(), "no token follows the prompt");
        Ok(Self {
            id,
            prompt_length: Some(prompt.len()),
            tokens: Some([&prompt[..], walked].concat()),
            is_followed: followed.is_some(),
            generated: Some(generated),
            final_logits: Vec::new(),
        })
    }
}
