//! The size of the own errors by kind of operation, in one sentence.

use std::collections::BTreeMap;

use kengine_engine::Operation;

use super::OwnError;
use super::limits::{Check, operation};

/// An error below this is what another order of f32 sums gives.
const EXACT: f64 = 2e-5;
/// Errors within this factor of each other count as one size.
const ALIKE: f64 = 8.0;
const PRODUCTS: [Operation; 4] = [Operation::Attention, Operation::Router, Operation::Experts, Operation::Head];

fn noun(kind: Operation) -> &'static str {
    match kind {
        Operation::Residual => "the residual sums are",
        Operation::Norms => "the norms are",
        Operation::Attention => "attention is",
        Operation::Router => "the routers are",
        Operation::Experts => "the experts are",
        Operation::Head => "the head is",
    }
}

/// Spells a share as a percentage with one significant digit.
fn roughly(share: f64) -> String {
    let rounded: f64 = format!("{:.0e}", 100.0 * share).parse().unwrap_or(f64::INFINITY);
    if rounded.is_finite() { format!("about {rounded}%") } else { "an infinite amount".into() }
}

/// Describes the median row of each kind's median stage, or returns `None` if no values were checked.
pub(super) fn describe(errors: &[OwnError]) -> Option<String> {
    let mut by_kind = BTreeMap::<Operation, Vec<&OwnError>>::new();
    for error in errors.iter().filter(|error| error.check == Check::Values.name()) {
        by_kind.entry(operation(error.stage_id)).or_default().push(error);
    }
    let size = |(&kind, own): (&Operation, &mut Vec<&OwnError>)| {
        own.sort_by(|a, b| a.median.total_cmp(&b.median));
        Some((kind, own[own.len() / 2].median)).filter(|&(_, size)| size > EXACT)
    };
    let off: BTreeMap<Operation, f64> = by_kind.iter_mut().filter_map(size).collect();
    let is_hidden = |error: &&OwnError| error.suspect && !off.contains_key(&operation(error.stage_id));
    let hidden = errors.iter().filter(is_hidden).count();
    let rest = match (off.len(), by_kind.len() - off.len(), hidden) {
        (0, 0, _) => return None,
        (0, _, 0) => return Some("every operation is exact".into()),
        (0, _, _) => return Some("most operations are exact, and only single stages or rows are off".into()),
        (_, 0, _) => "",
        (_, _, 0) => ", and all else is within its limits",
        (_, _, _) => ", and all else is within its limits but for single stages or rows",
    };
    let (least, most) =
        off.values().fold((f64::INFINITY, 0.0), |(least, most), &size| (size.min(least), size.max(most)));
    let has = |kind: &Operation| off.contains_key(kind);
    // llama.cpp keeps routers in f32, so they may be exact where all other products are rounded.
    let are_products = off.keys().all(|kind| PRODUCTS.contains(kind))
        && PRODUCTS.iter().all(|kind| has(kind) || *kind == Operation::Router);
    if are_products && most <= ALIKE * least {
        let but = if has(&Operation::Router) { "" } else { " but the routers'" };
        return Some(format!("every product{but} is off by {}{rest}", roughly((least * most).sqrt())));
    }
    let parts = Vec::from_iter(off.iter().map(|(&kind, &size)| format!("{} off by {}", noun(kind), roughly(size))));
    Some(parts.join(", ") + rest)
}
