//! `kengine explain`: uses the model to tell the cause of a divergence from its consequences.

mod coverage;
mod limits;
mod own_error;
mod pattern;
mod recorded_model;
mod repairs;
mod replay;
mod verdict;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{LATENT_NORM_EPS, MODEL, PRECISION, REPAIR};
use kengine_engine::{Operation, Precisions};
use kengine_recording::{Shape, Source};
use kengine_store::names::{OWN_ERRORS, REPAIRS};
use kengine_store::plan::{ComparePlan, ExplainPlan, ModelPlan, Plan, Repair, Side};
use kengine_store::{Destination, Guard, RunFolder};
use serde::Serialize;

pub use own_error::OwnError;
pub use repairs::RepairRow;
pub use verdict::{Finding, Verdict};

use crate::compare::{self, Pair, Tally};
use crate::job::in_folder;
use crate::model::kernel_named;
use crate::probes::OwnProbe;
use crate::{LoadedModel, Session};
use coverage::Coverage;
use recorded_model::recorded_model;
use replay::{Replayer, Role, listed};

/// A rerun stands for a recorded run if their KLs are within this factor.
const FAITHFUL: f64 = 1.25;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub model: String,
    #[serde(flatten)]
    pub finding: Finding,
    pub rule: &'static str,
    /// The suspect stages in the order of computation, each with the first of its checks that fails.
    pub suspects: Vec<OwnError>,
    /// How large the own errors are, by kind of operation.
    pub pattern: Option<String>,
    pub stages: usize,
    pub stages_checked: usize,
    pub unchecked: Vec<String>,
    /// The stages that the candidate must record whole for the first divergence to be checked.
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

/// How much of the divergence is left once both sides choose the same experts.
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
    /// The share of the KL that replaying the routes removed.
    pub share: Option<f64>,
}

pub fn explain(session: &Session, plan: &ExplainPlan, destination: &Destination) -> Result<Summary> {
    let ComparePlan { rule, format, .. } = &plan.comparison;
    ensure!(
        plan.model.precision == Precisions::F32,
        "explain recomputes in f32 or as the candidate declares, and takes no other {PRECISION}"
    );
    let (guard, mut entries) = (Guard::default(), compare::entries(*format));
    entries.extend([OWN_ERRORS, REPAIRS].map(|table| format.file_name(table)));
    let pair = &compare::open_pair(&plan.comparison, kernel_named(plan.model.kernel.as_deref())?, &guard)?;
    let patched = patched_builds(plan, pair, &guard)?;
    destination.check(&guard, &entries)?;

    let model = load_model(session, &guard, plan, pair)?;
    let mut notes = Vec::new();
    let sides = Sides::load(session, &guard, pair, &model, &mut notes)?;
    let record = model.run_record(Plan::Explain(Box::new(plan.clone())));
    in_folder(session, &guard, destination, &entries, record, |folder| {
        let comparison = compare::examine(session, pair, rule, model.tokenizer(), folder)?;
        Inquiry { replayer: Replayer { pair, rule, session }, model, comparison, notes }
            .run(plan, sides, patched, folder)
    })
}

/// Warns that a suspect in attention may be only a difference of convention.
fn epsilon_note(model: &LoadedModel) -> Option<String> {
    let stated = model.checkpoint().disputed_epsilon().filter(|_| model.plan.latent_norm_eps.is_none())?;
    Some(format!(
        "the norms inside latent attention were recomputed with an epsilon of 1e-6, as in transformers. vLLM, SGLang \
         and llama.cpp use the config's {stated:e}, which may be why attention is a suspect: to judge such an engine, \
         give {LATENT_NORM_EPS} {stated:e} here and when recording the reference"
    ))
}

fn load_model(session: &Session, guard: &Guard, plan: &ExplainPlan, pair: &Pair) -> Result<LoadedModel> {
    // The reference's model comes first, since the candidate's would hide a difference in the weights.
    let model = match pair.runs.iter().find_map(|run| run.model.locator()) {
        Some(name) if !plan.names_model => {
            let model = session.load_guarded(&ModelPlan { name, ..plan.model.clone() }, guard);
            model.with_context(|| format!("the model that the recordings name ({MODEL} gives another)"))?
        }
        _ => session.load_guarded(&plan.model, guard).context(MODEL)?,
    };
    for run in &pair.runs {
        run.shape.check_same(&Shape::from(model.info()), [&run.name, &model.plan.name])?;
    }
    Ok(model)
}

/// The models with which kengine runs the two sides again.
struct Sides {
    reference: LoadedModel,
    /// The candidate's model, or `None` if kengine cannot repeat the candidate.
    candidate: Option<LoadedModel>,
}

impl Sides {
    /// Loads both sides, or returns `None` if the runs do not have the tokens to walk. `notes` gets the reason why a
    /// side is missing.
    fn load(
        session: &Session,
        guard: &Guard,
        pair: &Pair,
        model: &LoadedModel,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        if !pair.reference().source.has_tokens() || pair.candidate().source != Source::Recording {
            notes.push(
                "routing's share and repairs need the reference's tokens, and a recording as the candidate".into(),
            );
            return Ok(None);
        }
        let reference = recorded_model(session, pair.reference(), &[model]).unwrap_or_else(|why| {
            let name = &model.plan.name;
            notes.push(format!("{name} in f32 stands in for the reference, which kengine cannot rerun: {why:#}"));
            model.clone()
        });
        let candidate = recorded_model(session, pair.candidate(), &[model, &reference]).inspect_err(|why| {
            notes.push(format!(
                "kengine cannot rerun the candidate: {why:#}. Add rows to the repair table with {REPAIR} \
                 NAME=RECORDING"
            ));
        });
        let sides = Self { reference, candidate: candidate.ok() };
        [&sides.reference].into_iter().chain(&sides.candidate).try_for_each(|model| model.protect(guard))?;
        Ok(Some(sides))
    }
}

/// Judges the recording of each patched build, which must have as many decode positions as the candidate.
fn patched_builds(plan: &ExplainPlan, pair: &Pair, guard: &Guard) -> Result<Vec<(String, Tally)>> {
    let ComparePlan { reference, prompt_length, rule, .. } = &plan.comparison;
    let mut rows: Vec<(String, Tally)> = Vec::new();
    for repair in &plan.repairs {
        let Repair::Recorded { name, path } = repair else { continue };
        let judge = || {
            ensure!(rows.iter().all(|(other, _)| other != name), "that name is given twice");
            guard.reads_run("patched build", path)?;
            let side = Side { path: path.clone(), positions: None, arm: None };
            let (tally, wanted) =
                (Pair::open(reference, &side, *prompt_length, pair.kernel)?.tally(rule)?, pair.tally(rule)?.compared);
            ensure!(tally.compared > 0, "it has no logits to judge");
            ensure!(
                tally.compared == wanted,
                "it has {} decode positions to judge, and the candidate {wanted}",
                tally.compared
            );
            Ok(tally)
        };
        let tally = judge().with_context(|| format!("{REPAIR} {name}"))?;
        rows.push((name.clone(), tally));
    }
    Ok(rows)
}

struct Inquiry<'a> {
    replayer: Replayer<'a>,
    model: LoadedModel,
    comparison: compare::Summary,
    notes: Vec<String>,
}

impl Inquiry<'_> {
    fn run(
        mut self,
        plan: &ExplainPlan,
        sides: Option<Sides>,
        patched: Vec<(String, Tally)>,
        folder: &RunFolder,
    ) -> Result<Summary> {
        let pair = self.replayer.pair;
        let (mut coverage, mut errors) = (Coverage::default(), Vec::new());
        if let (Source::Recording, Some(rounding)) = (pair.candidate().source, pair.candidate().rounding) {
            let alone = &pair.candidate_alone();
            coverage = Coverage::of(alone, self.model.info())?;
            errors = own_error::measure(&Replayer { pair: alone, ..self.replayer }, &self.model, &coverage, rounding)?;
        }
        let (routing, mut repairs) = match &sides {
            Some(Sides { reference, candidate: Some(candidate) }) => {
                let unrepaired = self.replayer.judge("Running it again", candidate, &[], Role::Candidate)?;
                let routing = self.routing_share(candidate, Role::Candidate, Some(&unrepaired))?;
                (routing, self.repairs(plan, reference, candidate, &unrepaired)?)
            }
            Some(Sides { reference, candidate: None }) => {
                (self.routing_share(reference, Role::Reference, None)?, Vec::new())
            }
            None => (None, Vec::new()),
        };
        let unrepaired = &self.comparison.tally;
        if repairs.is_empty() && unrepaired.flips.is_some() {
            repairs.push(RepairRow::new(Repair::NONE.into(), "recording", unrepaired.clone(), unrepaired));
        }
        repairs.extend(patched.into_iter().map(|(name, tally)| RepairRow::new(name, "recording", tally, unrepaired)));
        folder.table(OWN_ERRORS, OwnError::schema())?.close_with(&errors)?;
        folder.table(REPAIRS, RepairRow::schema())?.close_with(&repairs)?;

        let pattern = pattern::describe(&errors);
        errors.retain(|error| error.suspect);
        if errors.iter().any(|error| limits::operation(error.stage_id) == Operation::Attention) {
            self.notes.extend(epsilon_note(&self.model));
        }
        let unchecked = coverage.unchecked.describe();
        let finding =
            verdict::judge(&repairs, &errors, pair.candidate().rounding.filter(|_| unchecked.is_empty()), unrepaired);
        errors.dedup_by_key(|error| error.stage_id);
        let dump_whole = coverage.to_dump_whole(&self.comparison, !errors.is_empty(), self.model.info());
        Ok(Summary {
            out: self.comparison.out.clone(),
            model: self.model.plan.name.clone(),
            finding,
            rule: verdict::RULE,
            suspects: errors,
            pattern,
            stages: coverage::all_stage_ids(self.model.info()).len(),
            stages_checked: coverage.checked.len(),
            unchecked,
            dump_whole: dump_whole
                .into_iter()
                .map(|stage_id| StageName { layer: stage_id.layer(), stage: stage_id.stage() })
                .collect(),
            routing,
            repairs,
            notes: self.notes,
            comparison: self.comparison,
        })
    }

    /// Measures how much of the divergence is due to routing, by running one side with the other's routes. `model` runs
    /// the side that has this `role`, and `plain` is its tally without replayed routes, if that is known.
    fn routing_share(
        &mut self,
        model: &LoadedModel,
        role: Role,
        plain: Option<&Tally>,
    ) -> Result<Option<RoutingShare>> {
        let (pair, before) = (self.replayer.pair, &self.comparison.tally);
        let donor = if role == Role::Candidate { pair.reference() } else { pair.candidate() };
        let layers = donor.trace(0)?.expert_layers();
        if layers.is_empty() || before.flips.is_none() || (role == Role::Reference && before.kl.is_none()) {
            self.notes.push("routing's share needs the routes and the logits of both sides".into());
            return Ok(None);
        }
        let probe = OwnProbe {
            name: "route-replay",
            options: vec![("missing", "skip".into()), ("repeats", "true".into()), ("layers", listed(layers))],
        };
        let probes = [self.replayer.playing(&probe, donor)?];
        let plain = plain.cloned().map_or_else(|| self.replayer.judge("Running it again", model, &[], role), Ok)?;
        if plain.kl.zip(before.kl).is_some_and(|(ours, theirs)| ours.max(theirs) > FAITHFUL * ours.min(theirs)) {
            self.notes.push(
                "routing's share is unknown: neither side can be rerun closely enough to give the recorded KL".into(),
            );
            return Ok(None);
        }
        let (before, after) = (plain, self.replayer.judge("Replaying the routes", model, &probes, role)?);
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

    fn repairs(
        &mut self,
        plan: &ExplainPlan,
        reference: &LoadedModel,
        candidate: &LoadedModel,
        unrepaired: &Tally,
    ) -> Result<Vec<RepairRow>> {
        if !candidate.record().is_same_model(&self.model.record()) {
            self.notes.push(format!(
                "the candidate has other weights than {MODEL}, and its own errors include that difference. To check \
                 its arithmetic alone, give its checkpoint as {MODEL}"
            ));
        }
        let mut sets: Vec<Vec<Operation>> = Operation::ALL.map(|kind| vec![kind]).into();
        let named = plan
            .repairs
            .iter()
            .filter_map(|repair| if let Repair::Kinds(kinds) = repair { Some(kinds.clone()) } else { None });
        for kinds in named.chain([Operation::ALL.into()]) {
            sets.extend((!sets.contains(&kinds)).then_some(kinds));
        }
        let has_other_weights = !candidate.record().is_same_model(&reference.record());
        let differs = |&kind: &Operation| {
            has_other_weights || candidate.plan.precision.of(kind) != reference.plan.precision.of(kind)
        };
        let mut rows = vec![RepairRow::new(Repair::NONE.into(), "rerun", unrepaired.clone(), unrepaired)];
        for kinds in sets {
            let name = repairs::name_of(&kinds);
            let tally = if kinds.iter().any(differs) {
                let repaired = candidate.repaired(reference, &kinds, self.replayer.session.cancel_token())?;
                self.replayer.judge(&format!("Repairing {name}"), &repaired, &[], Role::Candidate)?
            } else {
                unrepaired.clone()
            };
            rows.push(RepairRow::new(name, "rerun", tally, unrepaired));
        }
        if (unrepaired.kl, unrepaired.flips) != (self.comparison.tally.kl, self.comparison.tally.flips) {
            self.notes.push(
                "a rerun does not repeat the candidate bit for bit, so repairs are measured against the rerun".into(),
            );
        }
        Ok(rows)
    }
}
