//! Measures each operation's own error, by running the model with every input and every choice of experts taken
//! from the candidate.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use kengine_engine::{Operation, Precision, Precisions, Stage};
use kengine_host::{Discard, ProbeSet};
use kengine_recording::{Rounding, StageId};
use kengine_store::Schema;
use serde::Serialize;

use super::coverage::Coverage;
use super::limits::{Check, Limit, operation};
use super::replay::{Replayer, listed};
use crate::LoadedModel;
use crate::probes::OwnProbe;
use crate::tap::Tap;

const STAGE_NAMES: [&str; 14] = {
    let (mut names, mut index) = (["logits"; 14], 0);
    while index < Stage::ALL.len() {
        names[index] = Stage::ALL[index].name();
        index += 1;
    }
    names
};

/// The result of one check of one operation. The item and the position are those of its worst row.
#[derive(Clone, Debug, Serialize)]
pub struct OwnError {
    pub layer: Option<usize>,
    pub stage: &'static str,
    pub check: &'static str,
    pub suspect: bool,
    pub rows: usize,
    pub rows_beyond: usize,
    pub median: f64,
    pub median_limit: f64,
    /// The error of the worst row, which is infinite if the candidate's output holds NaN or infinity.
    pub worst: f64,
    pub worst_limit: f64,
    /// The factor by which the stage is a constant multiple of the recomputed one, if that explains a suspect.
    pub factor: Option<f64>,
    pub item: usize,
    pub position: u32,
    pub decode_position: Option<i64>,
    #[serde(skip)]
    pub(super) stage_id: StageId,
}

impl OwnError {
    pub(super) fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("layer", |row| row.layer)
            .column("stage", |row| row.stage)
            .column("check", |row| row.check)
            .column("suspect", |row| row.suspect)
            .column("rows", |row| row.rows as u64)
            .column("rows_beyond", |row| row.rows_beyond as u64)
            .column("median", |row| row.median)
            .column("median_limit", |row| row.median_limit)
            .column("worst", |row| row.worst)
            .column("worst_limit", |row| row.worst_limit)
            .column("item", |row| row.item)
            .column("position", |row| row.position)
            .column("decode_position", |row| row.decode_position)
            .column("factor", |row| row.factor)
    }
}

#[derive(Clone, Copy)]
struct Reading {
    item: u32,
    position: u32,
    distance: f32,
    /// The scale by which the distance is divided.
    size: f32,
    /// The multiple of the recomputed row that lies nearest to the candidate's.
    factor: f32,
    /// The candidate's distance from that multiple, over the multiple's norm.
    aside: f32,
}

impl Reading {
    fn new([item, position]: [f64; 2], distance: f64, size: f64) -> Self {
        let (item, position) = (item as u32, position as u32);
        Self { item, position, distance: distance as f32, size: size as f32, factor: 1.0, aside: 0.0 }
    }
}

#[derive(Default)]
struct Readings {
    by_check: BTreeMap<(StageId, Check), Vec<Reading>>,
    /// The norm that the residual stream last had, by item and position.
    streams: HashMap<(u32, u32), f64>,
    /// The items in which a NaN has been blamed on some stage. Later stages inherit the NaN, and are not blamed.
    spoilt: HashSet<u32>,
}

impl Readings {
    fn push(&mut self, stage_id: StageId, check: Check, reading: Reading) {
        if reading.distance.is_finite() || self.spoilt.insert(reading.item) {
            self.by_check.entry((stage_id, check)).or_default().push(reading);
        }
    }

    fn add_patch(&mut self, [item, position, layer, stage, distance, norm, recorded]: [f64; 7]) {
        let layer = layer.is_finite().then_some(layer as usize);
        let Some(stage_id) = StageId::new(layer, STAGE_NAMES[stage as usize]) else { return };
        let check = if matches!(stage_id, StageId::In(_, Stage::AttnPicks)) { Check::Picks } else { Check::Values };
        // A residual sum that cancels keeps the rounding of its terms, so the stream's earlier norm counts too.
        let before = (operation(stage_id) == Operation::Residual)
            .then(|| self.streams.insert((item as u32, position as u32), norm));
        let factor = (norm * norm + recorded * recorded - distance * distance) / (2.0 * norm * norm);
        let aside = ((recorded / (factor * norm)).powi(2) - 1.0).abs().sqrt();
        let reading = Reading::new([item, position], distance, norm.max(before.flatten().unwrap_or(0.0)));
        self.push(stage_id, check, Reading { factor: factor as f32, aside: aside as f32, ..reading });
    }

    fn add_replay(&mut self, [item, position, layer, shortfall, best, worst, weight_error]: [f64; 7]) {
        let (stage_id, at) = (StageId::In(layer as usize, Stage::Router), [item, position]);
        // The scores of such a row are not the candidate's, and say nothing about its choice.
        if weight_error.is_infinite() {
            return self.push(stage_id, Check::Weights, Reading::new(at, weight_error, 1.0));
        }
        self.push(stage_id, Check::Groups, Reading::new(at, f64::from(u8::from(shortfall.is_infinite())), 1.0));
        if shortfall.is_finite() {
            // A large bias leaves few of f32's bits for the scores.
            let resolution = 2.0 * f64::from(f32::EPSILON) * best.abs().max(worst.abs());
            self.push(stage_id, Check::Selection, Reading::new(at, (shortfall - resolution).max(0.0), best - worst));
        }
        if !weight_error.is_nan() {
            self.push(stage_id, Check::Weights, Reading::new(at, weight_error, 1.0));
        }
    }
}

pub(super) fn measure(
    replayer: &Replayer,
    model: &LoadedModel,
    coverage: &Coverage,
    rounding: Rounding,
) -> Result<Vec<OwnError>> {
    if coverage.checked.is_empty() && coverage.selections.is_empty() {
        return Ok(Vec::new());
    }
    // An int8 product is repeated as such, since its rounding would hide a small fault.
    let mut precisions = Precisions::F32;
    for kind in Operation::ALL.into_iter().filter(|&kind| rounding.is_int8(kind)) {
        *precisions.of_mut(kind) = Precision::Int8;
    }
    let model = &model.in_precision(precisions);
    let stages: HashSet<&str> = coverage.whole.iter().map(|stage_id| stage_id.stage()).collect();
    let skip = ("missing", "skip".to_owned());
    let mut own = vec![OwnProbe { name: "stage-patch", options: vec![skip.clone(), ("stages", listed(&stages))] }];
    if !coverage.replayed.is_empty() {
        let options = vec![
            skip,
            ("weights", "either".into()),
            ("repeats", "true".into()),
            ("layers", listed(&coverage.replayed)),
        ];
        own.push(OwnProbe { name: "route-replay", options });
    }
    let probes =
        own.iter().map(|probe| replayer.playing(probe, replayer.pair.candidate())).collect::<Result<Vec<_>>>()?;

    let columns = ["item", "position", "layer", "stage", "distance", "norm", "recorded_norm"];
    let patches = Tap::new("patches", columns, Readings::default(), Readings::add_patch).knowing(&STAGE_NAMES);
    let columns = ["item", "position", "layer", "shortfall", "best_score", "worst_score", "weight_error"];
    let replays = patches.also("replays", columns, Readings::add_replay);
    let hooks = ProbeSet::start(&probes, &model.view, |_| patches.around(replays.around(Box::new(Discard))))?;
    replayer.walk("Recomputing each operation", model, hooks, None)?;

    let is_told = |&((stage_id, check), _): &((StageId, Check), _)| match check {
        Check::Values | Check::Picks => coverage.checked.contains(&stage_id),
        Check::Groups if model.info().expert_groups == 1 => false,
        _ => stage_id.layer().is_some_and(|layer| coverage.selections.contains(&layer)),
    };
    let by_check = std::mem::take(&mut patches.state().by_check);
    let judged = |((stage_id, check), readings): ((StageId, Check), Vec<Reading>)| {
        let mut error = judge(stage_id, check, &readings, Limit::of(stage_id, check, rounding));
        error.decode_position = replayer.pair.item(error.item)?.decode_position(error.position);
        Ok(error)
    };
    by_check.into_iter().filter(is_told).map(judged).collect()
}

/// Returns the median by `key`. Of an even number of values, this is the upper of the middle two.
fn median<T: Copy>(mut values: Vec<T>, key: impl Fn(T) -> f64) -> T {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, |&a, &b| key(a).total_cmp(&key(b))).1
}

/// Holds the readings of one check against its limits. `readings` must not be empty.
fn judge(stage_id: StageId, check: Check, readings: &[Reading], limit: Limit) -> OwnError {
    // An output that happens to be tiny has the rounding of an ordinary one, so the median size is a floor.
    let floor =
        if check == Check::Values { median(readings.iter().map(|row| row.size).collect(), f64::from) } else { 0.0 };
    let error =
        |row: Reading| if row.distance == 0.0 { 0.0 } else { f64::from(row.distance) / f64::from(row.size.max(floor)) };
    let allowed = |base: f64, row: Reading| base + limit.per_position * f64::from(row.position);
    let excess = |base: f64| move |row: Reading| error(row) / allowed(base, row);

    let typical = median(readings.to_vec(), excess(limit.median));
    let worse = |a: Reading, b: Reading| if excess(limit.worst)(b) > excess(limit.worst)(a) { b } else { a };
    let worst = readings.iter().copied().fold(readings[0], worse);
    let rows_beyond = readings.iter().filter(|&&row| excess(limit.worst)(row) > 1.0).count();
    let excused = (limit.excused * readings.len() as f64).ceil() as usize;

    let factor = f64::from(median(readings.to_vec(), |row| row.factor.into()).factor);
    let left =
        |row: Reading| (f64::from(row.factor) / factor - 1.0).hypot(row.aside.into()) / allowed(limit.median, row);
    let is_multiple =
        check == Check::Values && excess(limit.median)(typical) > 1.0 && left(median(readings.to_vec(), left)) <= 1.0;
    OwnError {
        factor: is_multiple.then_some(factor),
        layer: stage_id.layer(),
        stage: stage_id.stage(),
        check: check.name(),
        suspect: excess(limit.median)(typical) > 1.0 || rows_beyond > excused,
        rows: readings.len(),
        rows_beyond,
        median: error(typical),
        median_limit: allowed(limit.median, typical),
        worst: error(worst),
        worst_limit: allowed(limit.worst, worst),
        item: worst.item as usize,
        position: worst.position,
        decode_position: None,
        stage_id,
    }
}
