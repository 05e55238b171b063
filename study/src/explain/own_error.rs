//! Each operation's own error: the model in f32, with every input and every choice taken from the candidate.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use kengine_engine::{Operation, Stage};
use kengine_host::{Discard, ProbeSet};
use serde::Serialize;

use super::coverage::Coverage;
use super::limits::{Check, Limit, operation};
use super::rerun::{Rerunner, listed};
use crate::probes::OwnProbe;
use crate::recording::{Rounding, Spot};
use crate::subject::Subject;
use crate::tap::Tap;

const STAGE_NAMES: [&str; 14] = {
    let (mut names, mut index) = (["logits"; 14], 0);
    while index < Stage::ALL.len() {
        names[index] = Stage::ALL[index].name();
        index += 1;
    }
    names
};

/// One check of one operation. The place is that of its worst row.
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
    /// Infinite if the candidate's output holds NaN or infinity.
    pub worst: f64,
    pub worst_limit: f64,
    pub item: usize,
    pub position: u32,
    pub decode_position: Option<i64>,
    #[serde(skip)]
    pub(super) spot: Spot,
}

#[derive(Clone, Copy)]
struct Reading {
    item: u32,
    position: u32,
    distance: f32,
    /// What the distance is measured against.
    size: f32,
}

#[derive(Default)]
struct Readings {
    by_check: BTreeMap<(Spot, Check), Vec<Reading>>,
    /// The norm that the residual stream last had, by item and position.
    streams: HashMap<(u32, u32), f64>,
    /// The items in which a NaN has been blamed on some stage. All later ones inherit it.
    spoilt: HashSet<u32>,
}

impl Readings {
    fn push(&mut self, spot: Spot, check: Check, [item, position]: [f64; 2], distance: f64, size: f64) {
        if distance.is_finite() || self.spoilt.insert(item as u32) {
            let reading =
                Reading { item: item as u32, position: position as u32, distance: distance as f32, size: size as f32 };
            self.by_check.entry((spot, check)).or_default().push(reading);
        }
    }

    fn add_patch(&mut self, [item, position, layer, stage, distance, norm]: [f64; 6]) {
        let layer = layer.is_finite().then_some(layer as usize);
        let Some(spot) = Spot::new(layer, STAGE_NAMES[stage as usize]) else { return };
        let check = if matches!(spot, Spot::In(_, Stage::AttnPicks)) { Check::Picks } else { Check::Values };
        // A sum that cancels keeps the rounding of its terms.
        let before =
            (operation(spot) == Operation::Residual).then(|| self.streams.insert((item as u32, position as u32), norm));
        self.push(spot, check, [item, position], distance, norm.max(before.flatten().unwrap_or(0.0)));
    }

    fn add_replay(&mut self, [item, position, layer, shortfall, best, worst, weight_error]: [f64; 7]) {
        let (spot, at) = (Spot::In(layer as usize, Stage::Router), [item, position]);
        // The scores of such a row are not the candidate's, and say nothing about its choice.
        if weight_error.is_infinite() {
            return self.push(spot, Check::Weights, at, weight_error, 1.0);
        }
        self.push(spot, Check::Groups, at, f64::from(u8::from(shortfall.is_infinite())), 1.0);
        if shortfall.is_finite() {
            // A large bias leaves few of f32's bits for the scores.
            let resolution = 2.0 * f64::from(f32::EPSILON) * best.abs().max(worst.abs());
            self.push(spot, Check::Selection, at, (shortfall - resolution).max(0.0), best - worst);
        }
        if !weight_error.is_nan() {
            self.push(spot, Check::Weights, at, weight_error, 1.0);
        }
    }
}

pub(super) fn measure(
    rerunner: &Rerunner,
    subject: &mut Subject,
    coverage: &Coverage,
    rounding: Rounding,
) -> Result<Vec<OwnError>> {
    if coverage.checked.is_empty() && coverage.selections.is_empty() {
        return Ok(Vec::new());
    }
    let stages: HashSet<&str> = coverage.whole.iter().map(|spot| spot.stage()).collect();
    let skip = ("missing", "skip".to_owned());
    let mut own = vec![OwnProbe { name: "stage-patch", options: vec![skip.clone(), ("stages", listed(&stages))] }];
    if !coverage.replayed.is_empty() {
        let options = vec![skip, ("weights", "either".into()), ("layers", listed(&coverage.replayed))];
        own.push(OwnProbe { name: "route-replay", options });
    }
    let probes = own.iter().map(|probe| rerunner.playing(probe, 1)).collect::<Result<Vec<_>>>()?;

    let columns = ["item", "position", "layer", "stage", "distance", "norm"];
    let patches = Tap::new("patches", columns, Readings::default(), Readings::add_patch).knowing(&STAGE_NAMES);
    let columns = ["item", "position", "layer", "shortfall", "best_score", "worst_score", "weight_error"];
    let replays = patches.also("replays", columns, Readings::add_replay);
    let hooks = ProbeSet::start(&probes, &subject.view, |_| patches.around(replays.around(Box::new(Discard))))?;
    rerunner.walk("Recomputing each operation", subject, hooks, None)?;

    let is_told = |&((spot, check), _): &((Spot, Check), _)| match check {
        Check::Values | Check::Picks => coverage.checked.contains(&spot),
        Check::Groups if subject.info().expert_groups == 1 => false,
        _ => spot.layer().is_some_and(|layer| coverage.selections.contains(&layer)),
    };
    let by_check = std::mem::take(&mut patches.state().by_check);
    let judged = |((spot, check), readings): ((Spot, Check), Vec<Reading>)| {
        let mut error = judge(spot, check, &readings, Limit::of(spot, check, rounding));
        error.decode_position = rerunner.pair.item(error.item)?.decode_position(error.position);
        Ok(error)
    };
    by_check.into_iter().filter(is_told).map(judged).collect()
}

/// The upper one of an even number.
fn median<T: Copy>(mut values: Vec<T>, key: impl Fn(T) -> f64) -> T {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, |&a, &b| key(a).total_cmp(&key(b))).1
}

/// `readings` is not empty.
fn judge(spot: Spot, check: Check, readings: &[Reading], limit: Limit) -> OwnError {
    // An output that happens to be tiny has the rounding of an ordinary one.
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
    OwnError {
        layer: spot.layer(),
        stage: spot.stage(),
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
        spot,
    }
}
