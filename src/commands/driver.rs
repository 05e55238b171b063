//! The two hidden commands through which `kengine-ray` runs a job on other machines. They are no public interface:
//! the driver and the binary come in one package, and change together.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use kengine_store::plan::{Plan, Shard};
use kengine_store::{Destination, read_json};
use kengine_study::{ProbeFile, probe_files};
use serde::{Deserialize, Serialize};

use super::{Context, job, score, sweep};
use crate::arguments::{count, kernel_from_environment};

#[derive(clap::Args)]
pub struct PlanArguments {
    /// The job's command, without the program
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

#[derive(clap::Args)]
pub struct ExecArguments {
    /// A file with a `plan` and a `destination`, as `plan` prints them
    file: PathBuf,
    #[arg(long)]
    shard: Shard,
    #[arg(long, value_parser = count(1..))]
    threads: Option<usize>,
}

#[derive(Serialize)]
struct Planned {
    plan: Plan,
    destination: Destination,
    json: bool,
    probe_files: Vec<ProbeFile>,
    library: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Order {
    plan: Plan,
    destination: Destination,
}

pub fn plan(PlanArguments { words }: PlanArguments, context: &Context) -> Result<()> {
    let job::ParsedJob { mut plan, destination, json } = job::parse(&[vec!["kengine".into()], words].concat())?;
    let probe_files = plan.probes_mut().map_or(Ok(Vec::new()), |probes| probe_files(&context.session, probes))?;
    context.terminal.print_json(&Planned { plan, destination, json, probe_files, library: context.library.clone() })
}

pub fn exec(ExecArguments { file, shard, threads }: ExecArguments, context: &Context) -> Result<()> {
    let Order { mut plan, destination } = read_json(&file)?;
    *plan.shard_mut().context("only a sweep or a score has shards")? = Some(shard);
    if let Some(model) = plan.model_mut() {
        model.threads = threads.or(model.threads);
        model.kernel = model.kernel.take().or_else(kernel_from_environment);
    }
    let Context { session, terminal, .. } = context;
    match plan {
        Plan::Score(plan) => score::show(&kengine_study::score::score(session, &plan, &destination)?, true, terminal),
        Plan::Sweep(plan) => sweep::show(&kengine_study::sweep::sweep(session, &plan, &destination)?, true, terminal),
        _ => bail!("only a sweep or a score has shards"),
    }
}
