//! Opens run folders, and gives a plan to those of the first release, which stored only their command.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use kengine_store::plan::{ModelPlan, Plan};
use kengine_store::{Decoding, RunRecord, StoredRun};

use super::job;

/// The first release let the caches take this much, or a tenth of the weights if that was more.
const FIRST_RELEASE_CACHE_BYTES: usize = 256 << 20;

/// Opens a run of any release. The record has a plan afterwards, unless another engine wrote it.
pub fn open(folder: &Path) -> Result<StoredRun> {
    let mut run = StoredRun::open(folder)?;
    if run.record.plan.is_none() && run.record.kengine_version.is_some() {
        upgrade(&mut run).with_context(|| folder.display().to_string())?;
    }
    Ok(run)
}

/// No flag is ever taken away, so today's parser reads an old command. Its defaults may be others, though, so each
/// setting that has one is then taken from the record, which states what the run really used.
fn upgrade(run: &mut StoredRun) -> Result<()> {
    let (format, record) = (run.format(), &mut run.record);
    check_command(record)?;
    let job::ParsedJob { mut plan, destination, .. } =
        job::parse(&record.command).context("its command cannot be read")?;
    ensure!(plan.job() == record.job, "its command is not that of its job");
    if let Some(model) = plan.model_mut() {
        restore_model(model, record)?;
    }
    let damaged = "its record is damaged";
    match &mut plan {
        Plan::Run(plan) => {
            let generation = record.generation.as_ref().context(damaged)?;
            (plan.format, plan.max_tokens) = (format, generation.max_tokens.context(damaged)?);
            if let Decoding::Sampled(sampling) = generation.decoding {
                plan.sampling = sampling;
            }
        }
        Plan::Record(plan) => {
            (plan.format, plan.max_tokens) = (format, record.generation.as_ref().context(damaged)?.max_tokens)
        }
        Plan::Score(plan) => (plan.format, plan.seed) = (format, record.scoring.as_ref().context(damaged)?.seed),
        Plan::Sweep(plan) => (plan.format, plan.design) = (format, record.sweep.clone().context(damaged)?),
        Plan::Compare(plan) => (plan.format, plan.rule) = (format, record.rule.clone().context(damaged)?),
        Plan::Explain(plan) => {
            (plan.comparison.format, plan.comparison.rule) = (format, record.rule.clone().context(damaged)?)
        }
        Plan::Prune(_) | Plan::Patch(_) => {}
    }
    (record.plan, record.recipe) = (Some(plan), Some(destination.recipe));
    Ok(())
}

fn restore_model(plan: &mut ModelPlan, record: &RunRecord) -> Result<()> {
    let restored = || {
        let model = record.model.as_ref()?;
        Some(ModelPlan {
            name: model.name.clone()?,
            precision: record.precision.as_ref()?.parse().ok()?,
            device: record.device?,
            batch_tokens: record.batch_tokens?,
            latent_norm_eps: None,
            cache_bytes: Some(FIRST_RELEASE_CACHE_BYTES.max(model.weights_bytes? / 10)),
            date: record.chat_date?,
            ..plan.clone()
        })
    };
    *plan = restored().context("its record does not say how the model ran")?;
    Ok(())
}

/// The command is shown to the user, so it must not pass the run off as that of another of kengine's commands.
pub fn check_command(record: &RunRecord) -> Result<()> {
    let is_other = |name: &String| *name != record.job.to_string() && super::Command::has_subcommand(name);
    ensure!(!record.command.get(1).is_some_and(is_other), "its command is not that of its job");
    Ok(())
}
