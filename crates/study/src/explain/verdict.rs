//! The verdict on the repairs and the suspects. It claims only what their intervals and their rows support.

use std::collections::BTreeSet;

use kengine_base::counted;
use kengine_engine::{Operation, Stage};
use kengine_recording::{Float, Rounding, StageId};
use kengine_store::plan::Repair;
use serde::Serialize;

use super::OwnError;
use super::limits::{Check, Limit, operation};
use super::repairs::{ALL, MIN_POSITIONS, RepairRow, Share, name_of};
use crate::compare::Tally;

/// A repair clears the divergence if it leaves no more than this share.
const CLEARED: f64 = 0.2;

/// A repair of more kinds than this localises nothing.
const MAX_LOCAL_KINDS: usize = 2;

/// A suspect is firm if this many of its rows are beyond the limit. Fewer may be chance, or an effect of another fault.
const MIN_ROWS_BEYOND: usize = 5;
/// A fault in a router shows only where it tips a choice, so fewer rows do if the worst is [`GROSS`] times its limit.
const MIN_GROSS_ROWS: usize = 3;
const GROSS: f64 = 100.0;

/// With a limit above this, attention is as good as unchecked.
const BLIND: f64 = 0.15;
/// The number of decode positions to suggest when there are too few to estimate how many are needed.
const USUAL_POSITIONS: usize = 64;

/// The largest factor by which to suggest more positions. A share right at the threshold would need infinitely many.
const MAX_GROWTH: f64 = 32.0;

/// The rule has one sentence for each verdict, which begins with the verdict's name.
pub(super) const RULE: &str = "localised: a repair of one or two kinds of operation, or a patched build, leaves at \
    most 20% of the KL across its 95% interval, and of the median KL too unless a suspect is firm; or no repair was \
    tried, every stage was checked, all suspects are of one kind, and one is firm (its median row or 5 rows are beyond \
    the limit, or 3 rows with one 100 times beyond). \
    spread: repairing all kinds together leaves at most 20% of the KL, but repairing any one kind leaves more than \
    20% of the KL or of the median KL, across its 95% interval. \
    sound: the candidate declares int8 or the type of its KV cache, no repair was tried, every stage was checked, and \
    none is a suspect. \
    undetermined: the evidence meets none of the other rules";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Localised,
    Spread,
    Sound,
    Undetermined,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub reason: String,
    /// About how many decode positions would decide, if there are too few.
    pub positions_needed: Option<usize>,
}

impl Finding {
    fn new(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self { verdict, reason: reason.into(), positions_needed: None }
    }

    fn too_few(why: String, needed: usize) -> Self {
        let reason = format!("too few positions: {why}; about {needed} decode positions should do");
        Self { verdict: Verdict::Undetermined, reason, positions_needed: Some(needed) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Clears,
    Fails,
    /// The interval spans the threshold. About `growth` times as many positions would decide.
    Unsure {
        growth: f64,
    },
}

impl Share {
    fn outcome(self) -> Outcome {
        if self.interval.high <= CLEARED {
            return Outcome::Clears;
        }
        if self.interval.low > CLEARED {
            return Outcome::Fails;
        }
        // On a logarithmic scale an interval shrinks with the square root of the number of positions. The factor 2
        // allows for the share itself moving.
        let edge = if self.value <= CLEARED { self.interval.high } else { self.interval.low };
        let growth = 2.0 * ((edge / self.value).ln() / (CLEARED / self.value).ln()).powi(2);
        Outcome::Unsure { growth: if growth.is_nan() { 4.0 } else { growth.clamp(2.0, MAX_GROWTH) } }
    }
}

/// Decides whether a repair clears the divergence. A few routers that tipped over a near-tie can account for most of
/// the mean KL, and any change may happen to tip them back. So the median must be cleared too, unless a firm suspect
/// shows that there is a fault.
fn outcome(row: &RepairRow, has_firm_suspect: bool) -> Outcome {
    // A row has no share if its own KL is infinite.
    let Some(mean) = row.mean() else { return Outcome::Fails };
    let shares: Vec<Share> =
        [Some(mean), if has_firm_suspect { None } else { row.median() }].into_iter().flatten().collect();
    if shares.iter().any(|share| share.outcome() == Outcome::Fails) {
        return Outcome::Fails;
    }
    let growth = |share: &Share| if let Outcome::Unsure { growth } = share.outcome() { Some(growth) } else { None };
    // One share that turns out too large would decide, but a repair that clears must show it for both.
    let to_fail = shares.iter().filter(|share| share.value > CLEARED).filter_map(growth).reduce(f64::min);
    to_fail
        .or(shares.iter().filter_map(growth).reduce(f64::max))
        .map_or(Outcome::Clears, |growth| Outcome::Unsure { growth })
}

fn is_firm(suspect: &OwnError) -> bool {
    let is_gross = suspect.rows_beyond >= MIN_GROSS_ROWS && suspect.worst > GROSS * suspect.worst_limit;
    let is_typical = suspect.rows >= MIN_POSITIONS && suspect.median > suspect.median_limit;
    // A NaN is firm by itself: chance does not produce one, and only the first in each item is counted.
    is_typical || is_gross || suspect.rows_beyond >= MIN_ROWS_BEYOND || !suspect.worst.is_finite()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Gives the verdict. `suspects` has every check that failed, and `recorded` compares the two recordings. `checked` is
/// the candidate's precision, if all its stages were checked.
pub(super) fn judge(rows: &[RepairRow], suspects: &[OwnError], checked: Option<Rounding>, recorded: &Tally) -> Finding {
    let (positions, has_diverged) = (recorded.compared, recorded.kl != Some(0.0));
    let undetermined = |why: &str| Finding::new(Verdict::Undetermined, why);
    let unrepaired = rows.iter().find(|row| row.repair == Repair::NONE);
    let kinds: BTreeSet<Operation> = suspects.iter().map(|suspect| operation(suspect.stage_id)).collect();
    // A rerun that does not diverge lacks the candidate's fault, so its repairs say nothing of that fault.
    let is_rerun_exact = unrepaired.is_some_and(|none| none.source == "rerun" && none.tally.kl == Some(0.0));
    let misses_fault = is_rerun_exact && (has_diverged || !suspects.is_empty());
    let has_repairs = rows.iter().any(|row| row.kinds > 0 && !(misses_fault && row.source == "rerun"));
    if !has_repairs && kinds.len() == 1 && checked.is_some() {
        return by_suspects(suspects, &name_of(&Vec::from_iter(kinds)), positions);
    }
    let is_foreign = unrepaired.is_none_or(|none| none.source != "rerun");
    if let Some(rounding) = checked.filter(|_| is_foreign && !has_repairs && suspects.is_empty()) {
        return without_suspects(rounding);
    }
    match unrepaired {
        _ if misses_fault && !has_repairs => {
            undetermined("kengine's rerun of the candidate does not diverge as its recording does")
        }
        Some(none) if !misses_fault && none.tally.kl == Some(0.0) => undetermined("the logits do not diverge"),
        Some(none) if has_repairs => match none.mean() {
            Some(_) => by_repairs(rows, suspects.iter().any(is_firm), positions),
            None if positions < MIN_POSITIONS => Finding::too_few(
                format!("{positions} judged, and a verdict needs {MIN_POSITIONS} at the least"),
                USUAL_POSITIONS,
            ),
            None => undetermined("there is no KL, and there are too few flips to go by"),
        },
        _ if suspects.is_empty() && checked.is_none() => {
            undetermined("no repair was tried, and no stage is a suspect, but not all could be checked")
        }
        _ => undetermined("no repair was tried, and the own errors do not single out one kind of operation"),
    }
}

fn without_suspects(rounding: Rounding) -> Finding {
    let (name, unseen) = (rounding.name(), Limit::of(StageId::In(0, Stage::AttnOut), Check::Values, rounding).median);
    let caveat = format!(
        "a fault in attention below about {} would not show: record again with a KV cache in f16",
        percent(unseen)
    );
    if unseen > BLIND {
        return Finding::new(
            Verdict::Undetermined,
            format!("every operation is within what {name} explains, but {caveat}"),
        );
    }
    let caveat =
        if rounding.cache_epsilon() > Float::F16.epsilon() { format!(", though {caveat}") } else { String::new() };
    // Programs expect one of the three other verdicts for a recording that declares only floats.
    let verdict = if rounding.is_quantised() { Verdict::Sound } else { Verdict::Undetermined };
    Finding::new(verdict, format!("the engine is sound: every operation is within what {name} explains{caveat}"))
}

fn by_suspects(suspects: &[OwnError], kind: &str, positions: usize) -> Finding {
    match suspects.iter().max_by_key(|suspect| (is_firm(suspect), suspect.rows_beyond)) {
        Some(best) if !is_firm(best) => {
            let why = format!(
                "no suspect has more than {} of {} beyond its limit",
                best.rows_beyond,
                counted(best.rows, "row")
            );
            let needed = positions.max(best.rows) * MIN_ROWS_BEYOND / best.rows_beyond.max(1);
            Finding::too_few(why, needed.max(USUAL_POSITIONS).next_power_of_two())
        }
        _ => Finding::new(Verdict::Localised, format!("all suspects are in {kind}; no repair was tried")),
    }
}

fn by_repairs(rows: &[RepairRow], has_firm_suspect: bool, positions: usize) -> Finding {
    let outcome = |row: &RepairRow| outcome(row, has_firm_suspect);
    let row_of = |name: &str| rows.iter().find(|row| row.repair == name);
    let local: Vec<&RepairRow> = rows.iter().filter(|row| (1..=MAX_LOCAL_KINDS).contains(&row.kinds)).collect();

    let mut clearing: Vec<&RepairRow> = local.iter().copied().filter(|row| outcome(row) == Outcome::Clears).collect();
    if let Some(fewest_kinds) = clearing.iter().map(|row| row.kinds).min() {
        clearing.retain(|row| row.kinds == fewest_kinds);
        let best = contenders(&clearing);
        let names: Vec<&str> = best.iter().map(|(row, _)| row.repair.as_str()).collect();
        let left = best.iter().map(|(_, share)| share.value).fold(0.0, f64::max);
        let bound = if best.len() > 1 { "at most " } else { "" };
        return Finding::new(
            Verdict::Localised,
            format!("repairing {} leaves {bound}{}", names.join(" or "), percent(left)),
        );
    }

    let growth = |row: &RepairRow| if let Outcome::Unsure { growth } = outcome(row) { Some(growth) } else { None };
    let open: Vec<f64> = local.iter().copied().chain(row_of(ALL)).filter_map(growth).collect();
    if let Some(growth) = open.iter().copied().reduce(f64::max) {
        let why = format!("on {positions}, {} may or may not clear the divergence", counted(open.len(), "repair"));
        return Finding::too_few(why, ((positions as f64 * growth) as usize).next_power_of_two());
    }

    let is_exhaustive = Operation::ALL.iter().all(|kind| row_of(kind.name()).is_some());
    match row_of(ALL).map(outcome) {
        Some(Outcome::Clears) if is_exhaustive => Finding::new(Verdict::Spread, spread_reason(&local)),
        Some(_) if is_exhaustive => Finding::new(
            Verdict::Undetermined,
            "even all repairs together do not clear it, so the reference differs in something else",
        ),
        _ => Finding::new(Verdict::Undetermined, "no repair clears it, and not every kind was tried"),
    }
}

/// Returns the repair that leaves least, followed by all repairs whose intervals overlap its interval.
fn contenders<'a>(rows: &[&'a RepairRow]) -> Vec<(&'a RepairRow, Share)> {
    let mut ranked: Vec<(&RepairRow, Share)> = rows.iter().filter_map(|&row| Some((row, row.mean()?))).collect();
    ranked.sort_by(|a, b| a.1.value.total_cmp(&b.1.value));
    let reach = ranked.first().map_or(0.0, |(_, best)| best.interval.high);
    ranked.retain(|(_, share)| share.interval.low <= reach);
    ranked
}

fn spread_reason(local: &[&RepairRow]) -> String {
    match contenders(local)[..] {
        [(best, share)] => {
            let luck = if share.value <= CLEARED { ", but only by changing a few positions" } else { "" };
            format!("the best repair, {}, leaves {}{luck}", best.repair, percent(share.value))
        }
        _ => "no repair clears it alone, and none stands apart from the others".into(),
    }
}
