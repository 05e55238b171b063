//! What a sweep found, in plain words.

use kengine_base::{counted, figure};
use kengine_store::Basis;
use kengine_store::plan::{Method, Mode, Scope};

use super::Map;
use super::cells::{Cells, Row};
use crate::summaries::{Accuracy, Effect, Set, Sweep, number};

pub(crate) fn sentences(summary: &Sweep, map: Option<&Map>) -> Vec<String> {
    let found = match (&summary.together, map) {
        (Some(set), _) => together(set),
        (None, Some(map)) if summary.scope.is_some() => strongest(summary, &map.cells),
        (None, Some(map)) => largest_reap(summary, &map.cells),
        (None, None) => Some(vec!["The tables have what this part measured.".into()]),
    };
    let mut sentences =
        found.unwrap_or_else(|| vec!["No effect was measured: no token of this corpus reached what was swept.".into()]);
    let corpus = format!("{} in {}", counted(summary.tokens, "scored token"), counted(summary.items, "item"));
    let how = summary.mode.zip(summary.scope).map(|(mode, scope)| format!(", in mode {mode} at {scope} scope"));
    sentences.push(format!("The sweep is over {corpus}{}.", how.unwrap_or_default()));
    if summary.method == Some(Method::Gradient) {
        sentences.push("The map's effects are estimates from gradients.".into());
        sentences.extend(summary.accuracy.iter().filter_map(accuracy));
    } else if map.is_some_and(|map| map.cells.rows.iter().any(|row| row.basis.is_sample())) {
        sentences.push("The map has estimates from samples of tokens, which are marked ≈.".into());
    }
    sentences
}

/// Returns the row with the largest figure. A tie goes to the first.
fn largest<'a>(rows: impl Iterator<Item = &'a Row>, figure: impl Fn(&Row) -> Option<f64>) -> Option<&'a Row> {
    rows.filter_map(|row| Some((figure(row)?, row))).min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, row)| row)
}

fn name(cell: &Row) -> String {
    format!("Expert {} of layer {}", cell.expert, cell.layer)
}

/// Words a KL so that an estimate says that it is one, and what it rests on.
fn a_kl(effect: &Effect, basis: Basis) -> String {
    let (kl, changed) = (number(effect.kl), basis.changed.unwrap_or(0) as usize);
    let tokens = match basis.rerun {
        Some(sampled) if basis.is_sample() => format!("{sampled} of {}", counted(changed, "token")),
        _ => format!("gradients at {}", counted(changed, "token")),
    };
    if basis.is_estimate() { format!("an estimated KL of {kl} (from {tokens})") } else { format!("a KL of {kl}") }
}

fn strongest(summary: &Sweep, cells: &Cells) -> Option<Vec<String>> {
    let top = largest(cells.rows.iter().map(|row| cells.counting_kl(row)), Row::kl)?;
    let (name, kl) = (name(top), a_kl(&top.effect, top.basis));
    let fate = if summary.mode == Some(Mode::Swap) { "replaced" } else { "taken out" };
    let lead = if summary.cells == 1 {
        format!("{name} moves the predictions by {kl} when it is {fate}.")
    } else {
        let swept = counted(summary.cells, "expert");
        format!("{name} matters most of the {swept} swept: when it is {fate}, the predictions move by {kl}.")
    };
    let (first, check) = cells.rows_of(top);
    let twice = check.map(|check| {
        let scope = if first.basis.scope == Some(Scope::Token) { " at token scope" } else { "" };
        let (first, exact) = (a_kl(&first.effect, first.basis), number(check.effect.kl));
        format!("It was measured twice: first with {first}{scope}, and then exactly at sequence scope, with {exact}.")
    });
    Some([lead, change_in_nll(top, cells.counting_delta_nll(top))].into_iter().chain(twice).collect())
}

/// Words the change in NLL of the row `change`. The flips belong with the KL, which is that of the row `top`.
fn change_in_nll(top: &Row, change: &Row) -> String {
    let is_estimate = change.basis.is_estimate();
    match change.basis.scope.filter(|&scope| Some(scope) != top.basis.scope) {
        Some(scope) => {
            let alone = Effect { flips: None, ..change.effect }.describe(is_estimate);
            format!("{alone} Unlike the KL, that figure is at {scope} scope, where it is larger.")
        }
        None => change.effect.describe(is_estimate),
    }
}

fn largest_reap(summary: &Sweep, cells: &Cells) -> Option<Vec<String>> {
    let top = largest(cells.rows.iter(), |row| Some(row.reap?.0))?;
    Some(vec![
        format!("{} has the largest REAP of {}, {}.", name(top), counted(summary.cells, "expert"), number(top.reap)),
        "Nothing was ablated: these are proxies, not effects.".into(),
    ])
}

fn together(set: &Set) -> Option<Vec<String>> {
    set.effect.kl?;
    let lead = format!("Taking out {} together moves the predictions by {}.", set.cells, a_kl(&set.effect, set.basis));
    let rank = |sets: usize, kind: &str, as_strong: Option<usize>, p_value: Option<f64>| {
        let others = counted(sets, "random set");
        Some(format!("The KL is as large in {} of {others}{kind} (p = {}).", as_strong?, figure(p_value?)))
    };
    let random = rank(set.random_sets, "", set.random_as_strong, set.p_value);
    let matched = rank(set.matched_sets, " matched in routing frequency", set.matched_as_strong, set.matched_p_value);
    Some([lead, set.effect.describe(set.basis.is_estimate())].into_iter().chain(random).chain(matched).collect())
}

fn accuracy(Accuracy { sample, cells, spearman, median_ratio }: &Accuracy) -> Option<String> {
    let which = if sample == "audited" { "randomly chosen expert" } else { "strongest expert" };
    let ranks = spearman.map_or(String::new(), |spearman| format!(", and their Spearman correlation is {spearman:.2}"));
    Some(format!(
        "On {} measured exactly, the median estimate is {:.2} times the exact KL{ranks}.",
        counted(*cells, which),
        (*median_ratio)?
    ))
}
