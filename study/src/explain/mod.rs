//! `kengine explain`: uses the model to tell the cause of a divergence from its consequences.

mod coverage;
mod limits;
mod own_error;
mod repairs;
mod rerun;
mod setup;

use anyhow::{Context, Result, ensure};
use kengine_host::ColumnKind::{Boolean, Float64, Int64, Text, Uint32};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use own_error::OwnError;
pub use repairs::{Repair, RepairRow, Verdict};

use crate::compare::{self, FLIP_FIGURES, Pair, Side, Tables, Tally};
use crate::folder::RunFolder;
use crate::probes::OwnProbe;
use crate::recording::{Shape, Source};
use crate::subject::{ModelRecord, Subject};
use crate::{ModelSettings, Operation, Precisions, Reporter};
use coverage::Coverage;
use rerun::{Rerunner, Role, listed};
use setup::Setup;

/// A rerun stands for a recorded run if their KLs are within this factor.
const FAITHFUL: f64 = 1.25;
const OWN_ERRORS: &str = "own-errors";
const REPAIRS: &str = "repairs";

#[derive(Clone, Debug)]
pub struct Plan {
    pub comparison: compare::Plan,
    pub model: ModelSettings,
    /// If not, it is the model that a recording names, and `model.name` only if neither does.
    pub names_model: bool,
    pub repairs: Vec<Repair>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub model: String,
    pub verdict: Verdict,
    pub reason: String,
    pub rule: &'static str,
    /// In the order of computation, each stage with the first of its checks that fails.
    pub suspects: Vec<OwnError>,
    pub stages: usize,
    pub stages_checked: usize,
    pub unchecked: Vec<String>,
    /// What the candidate must record whole for the first divergence to be checked.
    pub dump_whole: Vec<StageName>,
    pub routing: Option<RoutingShare>,
    pub repairs: Vec<RepairRow>,
    pub notes: Vec<String>,
    pub comparison: compare::Summary,
}

#[derive(Debug, Serialize)]
pub struct StageName {
    pub layer: Option<usize>,
    pub stage: &'static str,
}

/// What is left once both sides choose the same experts.
#[derive(Debug, Serialize)]
pub struct RoutingShare {
    /// The side that was run again, with the other's experts.
    pub rerun: &'static str,
    /// The share of expert sets that differed.
    pub sets_changed: Option<f64>,
    pub kl: Option<f64>,
    pub kl_replayed: Option<f64>,
    pub flips: Option<usize>,
    pub flips_replayed: Option<usize>,
    /// The share of the KL that went.
    pub share: Option<f64>,
}

pub fn explain(plan: &Plan, reporter: &dyn Reporter) -> Result<Summary> {
    let compare::Plan { command, rule, destination, .. } = &plan.comparison;
    ensure!(
        plan.model.placement.precisions == Precisions::F32,
        "explain recomputes in f32, and takes no other --precision"
    );
    let mut files = Tables::files(destination.format);
    files.extend([OWN_ERRORS, REPAIRS].map(|table| destination.format.file_name(table)));
    destination.check(&files)?;

    let pair = plan.comparison.open()?;
    let patched = patched_builds(plan, &pair)?;
    // The reference's comes first, since the candidate's would hide a difference in the weights.
    let named = |model: &serde_json::Value| {
        ModelRecord::deserialize(model).ok().map(|model| model.locator()).or(model["name"].as_str().map(str::to_owned))
    };
    let name = pair.runs.iter().find_map(|run| named(&run.record["model"])).filter(|_| !plan.names_model);
    let context = if name.is_some() { "the model that the recordings name (--model gives another)" } else { "--model" };
    let settings = ModelSettings { name: name.unwrap_or_else(|| plan.model.name.clone()), ..plan.model.clone() };
    let subject = Subject::open(&settings, reporter).context(context)?;
    for run in &pair.runs {
        run.shape.check_same(&Shape::from(subject.info()), [&run.name, &settings.name])?;
    }

    let facts = [json!({"command": command, "rule": rule}), subject.record()];
    RunFolder::create(destination, "explain", &files, &facts)?.conclude(|folder| {
        let comparison = compare::examine(&pair, rule, subject.view.tokenizer.as_deref(), folder, reporter)?;
        let inquiry =
            Inquiry { rerunner: Rerunner::new(&pair, rule, reporter)?, subject, comparison, notes: Vec::new() };
        inquiry.run(plan, patched, folder)
    })
}

/// Each is judged on the very positions that the candidate is.
fn patched_builds(plan: &Plan, pair: &Pair) -> Result<Vec<(String, Tally)>> {
    let compare::Plan { sides, prompt_length, rule, .. } = &plan.comparison;
    let mut rows: Vec<(String, Tally)> = Vec::new();
    for repair in &plan.repairs {
        let Repair::Recorded { name, path } = repair else { continue };
        let judge = || {
            ensure!(rows.iter().all(|(other, _)| other != name), "that name is given twice");
            let side = Side { path: path.clone(), positions: None, arm: None };
            let (tally, wanted) =
                (Pair::open(&[sides[0].clone(), side], *prompt_length)?.tally(rule)?, pair.tally(rule)?.compared);
            ensure!(tally.compared > 0, "it has no logits to judge");
            ensure!(
                tally.compared == wanted,
                "it has {} decode positions to judge, and the candidate {wanted}",
                tally.compared
            );
            Ok(tally)
        };
        let tally = judge().with_context(|| format!("--repair {name}"))?;
        rows.push((name.clone(), tally));
    }
    Ok(rows)
}

struct Inquiry<'a> {
    rerunner: Rerunner<'a>,
    subject: Subject,
    comparison: compare::Summary,
    notes: Vec<String>,
}

impl Inquiry<'_> {
    fn run(mut self, plan: &Plan, patched: Vec<(String, Tally)>, folder: &RunFolder) -> Result<Summary> {
        let (pair, reporter) = (self.rerunner.pair, self.rerunner.reporter);
        let (mut coverage, mut errors) = (Coverage::default(), Vec::new());
        let (mut routing, mut repairs) = (None, Vec::new());
        let is_recording = pair.runs[1].source == Source::Recording;
        if let Some(rounding) = pair.runs[1].rounding.filter(|_| is_recording) {
            let alone = pair.candidate_alone();
            coverage = Coverage::of(&alone, self.subject.info())?;
            errors = own_error::measure(&self.rerunner.on(&alone), &mut self.subject, &coverage, rounding)?;
        }
        if is_recording && [Source::Recording, Source::Goldens].contains(&pair.runs[0].source) {
            let reference = Setup::recorded(&pair.runs[0], &self.subject, reporter).unwrap_or_else(|why| {
                let name = &self.subject.settings.name;
                self.notes
                    .push(format!("{name} in f32 stands in for the reference, which kengine cannot rerun: {why:#}"));
                Setup::of(&self.subject)
            });
            let candidate = Setup::recorded(&pair.runs[1], &self.subject, reporter);
            routing = self.routing_share(&reference, candidate.as_ref().ok())?;
            match candidate {
                Ok(candidate) => repairs = self.repairs(plan, &reference, &candidate)?,
                Err(why) => self.notes.push(format!(
                    "kengine cannot rerun the candidate: {why:#}. Add rows to the repair table with --repair NAME=RECORDING"
                )),
            }
        } else {
            self.notes.push(
                "routing's share and repairs need the reference's tokens, and a recording as the candidate".into(),
            );
        }
        let unrepaired = &self.comparison.tally;
        if repairs.is_empty() && unrepaired.flips.is_some() {
            repairs.push(RepairRow::new(repairs::NONE.into(), "recording", unrepaired.clone(), unrepaired));
        }
        repairs.extend(patched.into_iter().map(|(name, tally)| RepairRow::new(name, "recording", tally, unrepaired)));
        write_tables(folder, &errors, &repairs)?;

        errors.retain(|error| error.suspect);
        errors.dedup_by_key(|error| error.spot);
        let unchecked = coverage.unchecked.describe();
        let dump_whole = coverage.to_dump_whole(&self.comparison, !errors.is_empty(), self.subject.info());
        let (verdict, reason) = repairs::verdict(&repairs, &errors, unchecked.is_empty());
        Ok(Summary {
            out: self.comparison.out.clone(),
            model: self.subject.settings.name.clone(),
            verdict,
            reason,
            rule: repairs::RULE,
            suspects: errors,
            stages: coverage::all_spots(self.subject.info()).len(),
            stages_checked: coverage.checked.len(),
            unchecked,
            dump_whole: dump_whole
                .into_iter()
                .map(|spot| StageName { layer: spot.layer(), stage: spot.stage() })
                .collect(),
            routing,
            repairs,
            notes: self.notes,
            comparison: self.comparison,
        })
    }

    fn routing_share(&mut self, reference: &Setup, candidate: Option<&Setup>) -> Result<Option<RoutingShare>> {
        let (pair, before) = (self.rerunner.pair, &self.comparison.tally);
        let (setup, role, donor) =
            candidate.map_or((reference, Role::Reference, 1), |setup| (setup, Role::Candidate, 0));
        let layers = pair.runs[donor].trace(0)?.expert_layers();
        if layers.is_empty() || before.flips.is_none() || (role == Role::Reference && before.kl.is_none()) {
            self.notes.push("routing's share needs the routes and the logits of both sides".into());
            return Ok(None);
        }
        let probe =
            OwnProbe { name: "route-replay", options: vec![("missing", "skip".into()), ("layers", listed(layers))] };
        let (probes, mut subject) =
            ([self.rerunner.playing(&probe, donor)?], setup.open(setup, &[], self.rerunner.reporter)?);
        let plain = self.rerunner.judge("Running it again", &mut subject, &[], role)?;
        if plain.kl.zip(before.kl).is_some_and(|(ours, theirs)| ours.max(theirs) > FAITHFUL * ours.min(theirs)) {
            self.notes.push(
                "routing's share is unknown: neither side can be rerun closely enough to give the recorded KL".into(),
            );
            return Ok(None);
        }
        let (before, after) = (plain, self.rerunner.judge("Replaying the routes", &mut subject, &probes, role)?);
        Ok(Some(RoutingShare {
            rerun: if role == Role::Candidate { "candidate" } else { "reference" },
            sets_changed: self.comparison.full_agreement.map(|share| 1.0 - share),
            kl: before.kl,
            kl_replayed: after.kl,
            flips: before.flips,
            flips_replayed: after.flips,
            share: before.kl.zip(after.kl).filter(|&(kl, _)| kl > 0.0).map(|(kl, left)| 1.0 - left / kl),
        }))
    }

    fn repairs(&mut self, plan: &Plan, reference: &Setup, candidate: &Setup) -> Result<Vec<RepairRow>> {
        if !candidate.has_weights_of(&Setup::of(&self.subject)) {
            self.notes.push(
                "the candidate has other weights than --model, and its own errors include that difference. \
                 To check its arithmetic alone, give its checkpoint as --model"
                    .into(),
            );
        }
        let mut sets: Vec<Vec<Operation>> = Operation::ALL.map(|kind| vec![kind]).into();
        let named = plan
            .repairs
            .iter()
            .filter_map(|repair| if let Repair::Kinds(kinds) = repair { Some(kinds.clone()) } else { None });
        for kinds in named.chain([Operation::ALL.into()]) {
            sets.extend((!sets.contains(&kinds)).then_some(kinds));
        }
        let rerun = |kinds: &[Operation]| {
            let mut subject = candidate.open(reference, kinds, self.rerunner.reporter)?;
            self.rerunner.judge(&format!("Repairing {}", repairs::name_of(kinds)), &mut subject, &[], Role::Candidate)
        };
        let unrepaired = rerun(&[])?;
        let mut rows = vec![RepairRow::new(repairs::NONE.into(), "rerun", unrepaired.clone(), &unrepaired)];
        for kinds in sets {
            let tally = if candidate.is_changed_by(reference, &kinds) { rerun(&kinds)? } else { unrepaired.clone() };
            rows.push(RepairRow::new(repairs::name_of(&kinds), "rerun", tally, &unrepaired));
        }
        if (unrepaired.kl, unrepaired.flips) != (self.comparison.tally.kl, self.comparison.tally.flips) {
            self.notes.push(
                "a rerun does not repeat the candidate bit for bit, so repairs are measured against the rerun".into(),
            );
        }
        Ok(rows)
    }
}

fn write_tables(folder: &RunFolder, errors: &[OwnError], repairs: &[RepairRow]) -> Result<()> {
    let columns = [
        &[
            ("layer", Uint32),
            ("stage", Text),
            ("check", Text),
            ("suspect", Boolean),
            ("rows", Int64),
            ("rows_beyond", Int64),
        ][..],
        &["median", "median_limit", "worst", "worst_limit"].map(|name| (name, Float64)),
        &[("item", Uint32), ("position", Uint32), ("decode_position", Int64)],
    ];
    let mut table = folder.table(OWN_ERRORS, &columns.concat())?;
    errors.iter().try_for_each(|row| table.push(row))?;
    table.close()?;
    let columns =
        [&[("repair", Text), ("source", Text), ("compared", Uint32)][..], FLIP_FIGURES, &[("remaining", Float64)]];
    let mut table = folder.table(REPAIRS, &columns.concat())?;
    repairs.iter().try_for_each(|row| table.push(row))?;
    table.close()
}
