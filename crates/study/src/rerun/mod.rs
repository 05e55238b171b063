//! `kengine rerun`: runs an earlier run's plan again, and says whether the results are the same.

mod sameness;

use std::collections::BTreeSet;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use kengine_engine::Kernel;
use kengine_host::Limits;
use kengine_store::names::{INPUTS_FOLDER, ITEMS_FILE, RECORD_FILE, REPORT_FILE, SHARD_FOLDER};
use kengine_store::plan::{Input, InputSource, Job, ModelPlan, Plan, ProbePlan, Tokens};
use kengine_store::{Decoding, Destination, Generation, Guard, ModelRecord, RunRecord, StoredRun, files_under};
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::{Session, patch, record, run, score, sweep};
use sameness::{is_part_of, still_holds};

const JOBS: [Job; 5] = [Job::Run, Job::Score, Job::Sweep, Job::Record, Job::Patch];

/// These entries repeat the input or the tables, so they are not compared.
const NO_RESULTS: [&str; 3] = [INPUTS_FOLDER, REPORT_FILE, SHARD_FOLDER];

/// The user's settings for a rerun. The earlier run is untrusted, so the probes' limits and the paths of inputs and
/// outputs are not taken from its plan.
pub struct Overrides {
    /// Where the run's model is now.
    pub model: Option<String>,
    /// The kernel to use if the plan names none that this CPU has.
    pub kernel: Option<String>,
    pub limits: Limits,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub same: bool,
    pub files: usize,
    /// The files that differ, or that only one run has.
    pub different: Vec<String>,
    /// The settings that differ from the earlier run's, and may explain a difference in the results.
    pub changes: Vec<String>,
    /// If the results differ, the corrections to kengine that bear on them and that the earlier run did not have.
    pub corrections: Vec<String>,
}

/// Fails unless the run is one that can be repeated.
pub fn check(earlier: &StoredRun) -> Result<()> {
    let (job, name) = (earlier.record.job, earlier.folder.display());
    let jobs = JOBS.map(|job| job.to_string()).join(", ");
    ensure!(JOBS.contains(&job), "{name} is from {job}, and only the folders of {jobs} can be rerun");
    earlier.check_finished()?;
    if let Some(probe) = earlier.record.probes.iter().find(|probe| probe.in_process) {
        bail!("{name} cannot be rerun: its probe {} was an object in Python, of which it has no copy", probe.name);
    }
    let is_kept = kept_items(earlier).symlink_metadata().is_ok_and(|found| found.is_file());
    ensure!(is_kept, "{name} has no {INPUTS_FOLDER}/{ITEMS_FILE}, so it cannot be rerun");
    Ok(())
}

/// Repeats the earlier run and compares the results. The new run records the earlier command, whatever `destination`
/// has.
pub fn rerun(
    session: &Session,
    earlier: &StoredRun,
    overrides: &Overrides,
    destination: &Destination,
) -> Result<Summary> {
    check(earlier)?;
    let RunRecord { command, recipe, input_warnings, .. } = earlier.record.clone();
    let (recipe, input_warnings) =
        (recipe.unwrap_or(command.clone()), Some(input_warnings).filter(|all| !all.is_empty()));
    let destination = &Destination { command, recipe, input_warnings, ..destination.clone() };
    // The job itself may read nothing in the earlier folder, and must still not replace it.
    let guard = Guard::default();
    guard.reads_run("earlier run", &earlier.folder)?;
    destination.check_resumable(&guard, &earlier.record.outputs)?;

    let out = match redirected(session, earlier, overrides)? {
        Plan::Run(plan) => run::run(session, &plan, destination, None)?.out,
        Plan::Score(plan) => score::score(session, &plan, destination)?.out,
        Plan::Sweep(plan) => sweep::sweep(session, &plan, destination)?.out,
        Plan::Record(plan) => record::record(session, &plan, destination)?.out,
        Plan::Patch(plan) => patch::patch(session, &plan, destination)?.out,
        plan => bail!("a plan of {} cannot be rerun", plan.job()),
    };
    compare(earlier, &StoredRun::open(Path::new(&out))?)
}

fn kept_items(earlier: &StoredRun) -> PathBuf {
    earlier.folder.join(INPUTS_FOLDER).join(ITEMS_FILE)
}

/// Returns the earlier plan, changed to read the inputs that its folder keeps and to write only the new folder.
fn redirected(session: &Session, earlier: &StoredRun, overrides: &Overrides) -> Result<Plan> {
    let (mut plan, kept) = (earlier.plan()?.clone(), Input::plain(InputSource::File(kept_items(earlier))));
    if let Some(input) = plan.input_mut().filter(|input| !input.is_lone_prompt()) {
        *input = Input { prompting: input.prompting.clone(), ..kept.clone() };
    }
    if let Some(probes) = plan.probes_mut() {
        *probes = ProbePlan { kept_in: Some(earlier.folder.clone()), limits: overrides.limits, ..ProbePlan::NONE };
    }
    if let Plan::Record(plan) = &mut plan {
        (plan.ignore_eos, plan.goldens) = (plan.ignores_eos(), None);
        if plan.follows() {
            plan.tokens = Tokens::Given(kept);
        }
    }
    if let Plan::Score(plan) = &mut plan {
        plan.kl_base = None;
        plan.against = earlier.record.against.as_ref().and_then(ModelRecord::locator);
    }
    if let Some(model) = plan.model_mut() {
        find_model(session, model, earlier, overrides)?;
    }
    Ok(plan)
}

/// Points `plan` at the very model that ran, with a kernel and a KV cache budget that this machine can provide.
fn find_model(session: &Session, plan: &mut ModelPlan, earlier: &StoredRun, overrides: &Overrides) -> Result<()> {
    plan.kernel = plan.kernel.take().filter(|name| Kernel::named(name).is_ok()).or(overrides.kernel.clone());
    let model = session.load_recorded(earlier.record.model.as_ref(), plan, overrides.model.as_deref())?;
    plan.name.clone_from(&model.plan.name);
    plan.cache_bytes = Some(model.cache_budget().min(model.engine().spare_bytes().unwrap_or(usize::MAX)));
    Ok(())
}

fn compare(before: &StoredRun, now: &StoredRun) -> Result<Summary> {
    let mut paths = BTreeSet::new();
    for run in [before, now] {
        for entry in before.record.outputs.iter().filter(|entry| !NO_RESULTS.contains(&entry.as_str())) {
            paths.extend(files_under(&run.folder, Path::new(entry))?);
        }
    }
    // Hidden files are ignored, since file managers leave them behind.
    paths.retain(|path| !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
    let differs = |path: &&PathBuf| !still_holds(before, now, path).unwrap_or(false);
    let mut different: Vec<String> = paths.iter().filter(differs).map(|path| path.display().to_string()).collect();
    if !is_part_of(&before.record.findings(), &now.record.findings()) {
        different.push(format!("{RECORD_FILE} (its summary)"));
    }
    let changed = circumstances(&before.record).into_iter().zip(circumstances(&now.record)).filter(|(a, b)| a != b);
    let corrected = now.record.corrections.difference(&before.record.corrections).filter(|_| !different.is_empty());
    Ok(Summary {
        corrections: corrected.map(|correction| correction.description().into()).collect(),
        out: now.folder.display().to_string(),
        same: different.is_empty(),
        files: paths.len() + 1,
        different,
        changes: changed.map(|((name, before), (_, now))| format!("{name} was {before} and is {now}")).collect(),
    })
}

fn circumstances(record: &RunRecord) -> [(&'static str, Json); 11] {
    [
        ("kengine_version", json!(record.kengine_version)),
        ("generation", json!(record.generation.as_ref().map(comparable))),
        ("scoring", json!(record.scoring)),
        ("against", json!(record.against.as_ref().map(|model| [&model.config_sha256, &model.weights_fingerprint]))),
        ("sweep", json!(record.sweep)),
        ("precision", json!(record.precision)),
        ("device", json!(record.device)),
        ("kernel", json!(record.kernel)),
        ("threads", json!(record.threads)),
        ("batch_tokens", json!(record.batch_tokens)),
        ("cache_bytes", json!(record.plan.as_ref().and_then(|plan| plan.model()?.cache_bytes))),
    ]
}

/// A rerun follows its own copy of the tokens, so the path that a recording followed is left out.
fn comparable(generation: &Generation) -> Json {
    let sampling = if let Decoding::Sampled(sampling) = generation.decoding { Some(sampling) } else { None };
    json!({"max_tokens": generation.max_tokens, "sampling": sampling})
}
