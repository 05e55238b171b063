//! `kengine compare`: where two runs differ, and whether it matters. It needs no model.

mod adjudication;
mod difference;
mod omissions;
mod pair;
mod routers;
mod stages;
mod summary;
mod tables;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kengine_base::Unit;
use kengine_engine::{Kernel, Tokenizer};
use kengine_recording::Float;
use kengine_store::plan::{ComparePlan, Plan, Rule};
use kengine_store::{Destination, Guard, RunFolder, RunRecord, Words};

pub use adjudication::{Flip, Tally};
pub(crate) use adjudication::{Judge, Judgement};
pub(crate) use omissions::Omissions;
pub(crate) use pair::Pair;
pub use pair::SideSummary;
pub use routers::{RoutePair, RoutersAtFlip};
pub use stages::Divergence;
pub use summary::{BandGate, FlipRow, LayerRow, PromptRow, Summary, Verdict};
pub(crate) use tables::{entries, tally_schema};

use crate::Session;
use crate::job::in_folder;
use crate::model::kernel_named;
use pair::SharedItem;
use routers::Routers;
use stages::Stages;
use tables::{StageRow, Tables};

/// A summary lists this many prompts, and as many flips.
const LISTED: usize = 100;

/// Opens the plan's two runs, and has `guard` protect them.
pub(crate) fn open_pair(plan: &ComparePlan, kernel: Kernel, guard: &Guard) -> Result<Pair> {
    guard.reads_run("reference", &plan.reference.path)?;
    guard.reads_run("candidate", &plan.candidate.path)?;
    let pair = Pair::open(&plan.reference, &plan.candidate, plan.prompt_length, kernel)?;
    ensure!(
        !plan.needs_two_arms || pair.reference().arm != pair.candidate().arm,
        "name a candidate too: only a stage log with two arms is compared by itself"
    );
    Ok(pair)
}

pub fn compare(session: &Session, plan: &ComparePlan, destination: &Destination) -> Result<Summary> {
    let (guard, entries) = (Guard::default(), entries(plan.format));
    let pair = open_pair(plan, kernel_named(plan.kernel.as_deref())?, &guard)?;
    let record = RunRecord::new(Plan::Compare(plan.clone()));
    in_folder(session, &guard, destination, &entries, record, |folder| {
        examine(session, &pair, &plan.rule, None, folder)
    })
}

impl Pair {
    /// Judges the logits alone, without comparing stages or routes.
    pub(crate) fn tally(&self, rule: &Rule) -> Result<Tally> {
        self.indices().try_fold(Tally::default(), |mut total, index| {
            total.merge(&adjudication::adjudicate(&self.item(index)?, rule, &mut Omissions::default())?.tally);
            Ok(total)
        })
    }
}

/// Returns the ULPs that rounding explains by default. f32 sums in another order differ by far more ULPs than bf16
/// results do, which are rounded after the sum.
fn default_rounding_ulps(float: Float) -> f64 {
    if float == Float::F32 { 2048.0 } else { 4.0 }
}

struct Examination<'a> {
    pair: &'a Pair,
    rule: &'a Rule,
    tables: Tables,
    omissions: Omissions,
    stages: Stages,
    routers: Routers,
    tally: Tally,
    gate: BandGate,
    unjudged: usize,
    /// The number of decode positions at which anything other than logits was compared.
    other_decode_positions: usize,
    prompts: Vec<PromptRow>,
    flips: Vec<FlipRow>,
    words: Words,
    /// The token ids that were expected or chosen at a flip.
    flipped_tokens: BTreeSet<u32>,
}

/// Compares the two runs item by item, and writes the [`Tables`] and the tokens around each flip.
pub(crate) fn examine(
    session: &Session,
    pair: &Pair,
    rule: &Rule,
    tokenizer: Option<&Tokenizer>,
    folder: &RunFolder,
) -> Result<Summary> {
    let reporter = session.reporter();
    let float = pair
        .runs
        .iter()
        .filter_map(|run| run.rounding)
        .map(|rounding| rounding.coarsest())
        .fold(Float::F32, Float::max);
    let rounding_ulps = rule.rounding_ulps.unwrap_or(default_rounding_ulps(float));
    let mut work = Examination {
        pair,
        rule,
        tables: Tables::create(folder)?,
        omissions: Omissions::default(),
        stages: Stages::new(float, rounding_ulps),
        routers: Routers::default(),
        tally: Tally::default(),
        gate: BandGate::default(),
        unjudged: 0,
        other_decode_positions: 0,
        prompts: Vec::new(),
        flips: Vec::new(),
        words: Words::default(),
        flipped_tokens: BTreeSet::new(),
    };
    let items = pair.indices().count();
    work.omissions.lacking("whole items", None, pair.runs.each_ref().map(|run| run.walks.len() - items), "item");
    reporter.task_begins("Comparing", Unit::Items, 0, items as u64);
    for (done, index) in (1..).zip(pair.indices()) {
        session.cancel_token().check()?;
        work.add(&pair.item(index)?)?;
        reporter.task_reaches(done);
    }
    reporter.task_ends();

    let layers = work.write_growth()?;
    for recording in pair.runs.iter().filter_map(|run| run.folder.as_deref()) {
        work.words.spell(work.flipped_tokens.clone(), |_| Words::read(recording))?;
    }
    work.words.spell(work.flipped_tokens.clone(), |tokens| Ok(Words::of(tokenizer, tokens.iter().copied())))?;
    work.words.write(folder)?;
    let Examination { tables, omissions, stages, routers, mut tally, gate, .. } = work;
    tables.close()?;
    let rows_compared = stages.growth.values().map(|growth| growth.rows).sum();
    let verdict = match tally.hard {
        Some(1..) => Verdict::Fail,
        Some(0) if work.unjudged == 0 => Verdict::Pass,
        _ => Verdict::Inconclusive,
    };
    let ([ours, theirs], not_compared) = (pair.names(), omissions.describe());
    let is_windowed = rule.window.is_some() || rule.walk_steps.is_some();
    if tally.compared == 0 {
        tally.compared = work.other_decode_positions;
    }
    ensure!(tally.compared > 0 || !is_windowed, "nothing to compare: no decode position lies in the window");
    ensure!(
        tally.compared + rows_compared + routers.total.pairs > 0,
        "nothing to compare: {ours} and {theirs} have no tokens, stages or routes in common ({})",
        not_compared.first().map_or("both are empty", String::as_str)
    );
    let [reference, candidate] = pair.summaries();
    Ok(Summary {
        out: folder.path().display().to_string(),
        verdict,
        tally,
        band_gate: (gate.prompts > 0).then_some(gate),
        overlap: routers.total.overlap(),
        top_k: routers.top_k,
        full_agreement: routers.total.share(),
        first_divergence: stages.first,
        first_beyond_rounding: stages.first_beyond_rounding,
        first_route_difference: routers.first_difference,
        rows_compared,
        ulps_of: float.name(),
        rounding_ulps,
        reference,
        candidate,
        not_compared,
        prompts: work.prompts,
        first_flips: work.flips,
        layers,
    })
}

impl Examination<'_> {
    fn add(&mut self, item: &SharedItem) -> Result<()> {
        let outcome = adjudication::adjudicate(item, self.rule, &mut self.omissions)?;
        let flipped: Vec<u32> = outcome.flips.iter().map(|flip| flip.position).collect();
        let mut positions = BTreeSet::new();
        self.stages.add(item, &mut self.omissions, &mut |position| _ = positions.insert(position))?;
        let at_flips =
            self.routers.add(self.pair, item, &flipped, &mut self.omissions, &mut |routes, is_notable| {
                positions.insert(routes.position);
                if is_notable { self.tables.routes.push(routes) } else { Ok(()) }
            })?;
        self.keep_first_differences(item);
        let decode_positions =
            positions.into_iter().filter_map(|position| usize::try_from(item.decode_position(position)?).ok());
        let in_window = decode_positions.filter(|&at| self.rule.judges(at, item.prompt_length.unwrap_or(0))).count();
        self.other_decode_positions += in_window.max(outcome.free_positions);

        let first_gap = outcome.flips.first().map_or(0.0, Flip::worst_case_gap);
        // The band is compared in f32, because vllm.cpp subtracts in f32 here.
        let has_chain = outcome.tally.compared > 0 && self.rule.judges(0, 0) && !outcome.is_inconsistent;
        let in_band = has_chain.then_some(first_gap as f32 <= self.rule.band as f32);
        self.gate.prompts += usize::from(in_band.is_some());
        if in_band == Some(true) {
            self.gate.in_band += 1;
            self.gate.worst_gap = self.gate.worst_gap.max(first_gap);
        }
        self.tally.merge(&outcome.tally);
        self.unjudged += outcome.unjudged;

        let id = item.walks.iter().find_map(|walk| walk.id.clone());
        let mut row = PromptRow {
            item: item.index,
            id,
            tally: outcome.tally,
            in_band,
            final_logits_gap: outcome.final_logits_gap,
        };
        if row.tally.compared == 0 {
            row.tally.compared = in_window.max(outcome.free_positions);
        }
        self.tables.prompts.push(&row)?;
        self.prompts.extend((self.prompts.len() < LISTED).then_some(row));
        for row in outcome.flips.into_iter().zip(at_flips).map(|(flip, routers)| FlipRow { flip, routers }) {
            self.tables.flips.push(&row)?;
            if let Some(tokens) =
                item.walks.iter().find_map(|walk| walk.tokens.as_ref()).filter(|_| self.words.has_room(row.flip.hard))
            {
                self.words.add_context(item.index, row.flip.position as usize, tokens);
                self.flipped_tokens.extend([row.flip.expected].into_iter().chain(row.flip.chosen));
            }
            self.flips.extend((self.flips.len() < LISTED).then_some(row));
        }
        Ok(())
    }

    /// Keeps the text before each first difference that lies in this item, so that the report can show its token.
    fn keep_first_differences(&mut self, item: &SharedItem) {
        let Some(tokens) = item.walks.iter().find_map(|walk| walk.tokens.as_ref()) else { return };
        let of_stages = self.stages.first.iter().chain(&self.stages.first_beyond_rounding);
        let of_routes = self.routers.first_difference.iter().map(|first| (first.item, first.position));
        let places = of_stages.map(|first| (first.item, first.position)).chain(of_routes);
        for (_, position) in places.filter(|&(own, _)| own == item.index) {
            self.words.add_context(item.index, position as usize, tokens);
        }
    }

    fn write_growth(&mut self) -> Result<Vec<LayerRow>> {
        let (growth, routers) = (&self.stages.growth, &self.routers.by_layer);
        for (stage_id, figures) in growth {
            self.tables.stages.push(&StageRow {
                layer: stage_id.layer(),
                stage: stage_id.stage(),
                rows: figures.rows as u64,
                differing: figures.differing as u64,
                ulps: figures.ulps,
                error: figures.error.get(),
                sum_drift: figures.sum_drift.get(),
            })?;
        }
        let layers: BTreeSet<usize> =
            growth.keys().filter_map(|stage_id| stage_id.layer()).chain(routers.keys().copied()).collect();
        let row = |layer: usize| {
            let (stage_id, figures) = growth.iter().rfind(|(stage_id, _)| stage_id.layer() == Some(layer)).unzip();
            let agreement = routers.get(&layer).copied().unwrap_or_default();
            LayerRow {
                layer,
                stage: stage_id.map(|stage_id| stage_id.stage()),
                differing: figures.map(|figures| figures.differing as f64 / figures.rows as f64),
                ulps: figures.and_then(|figures| figures.ulps),
                error: figures.and_then(|figures| figures.error.get()),
                sum_drift: figures.and_then(|figures| figures.sum_drift.get()),
                overlap: agreement.overlap(),
                full_agreement: agreement.share(),
            }
        };
        let rows: Vec<LayerRow> = layers.into_iter().map(row).collect();
        rows.iter().try_for_each(|row| self.tables.layers.push(row))?;
        Ok(rows)
    }
}
