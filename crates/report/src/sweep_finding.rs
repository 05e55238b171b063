//! What a sweep found, in plain words.

use kengine_base::{counted, figure};
use kengine_store::Figure;
use kengine_store::plan::{Method, Mode, Scope};

use crate::summaries::{Accuracy, Cell, Set, Sweep, number};

pub(crate) fn sweep(summary: &Sweep, samples: Option<usize>) -> Vec<String> {
    // As in pruning, an exact figure takes the place of an estimate, and of two scopes the larger figure counts.
    let (is_estimate, exact) =
        (summary.method == Some(Method::Gradient), || summary.confirmed.iter().chain(&summary.audited));
    let is_replaced =
        |cell: &Cell| is_estimate && exact().any(|other| (other.layer, other.expert) == (cell.layer, cell.expert));
    let first = summary.strongest.iter().filter(|cell| !is_replaced(cell));
    let measured = first.chain(exact()).filter_map(|cell| Some((cell.effect.kl?.0, cell)));
    let a_kl = |cell: &Cell| if is_estimate && !is_replaced(cell) { "an estimated KL" } else { "a KL" };
    let best = measured.min_by(|a, b| b.0.total_cmp(&a.0));
    let name = |cell: &Cell| format!("Expert {} of layer {}", cell.expert, cell.layer);
    let (cells, fate) =
        (counted(summary.cells, "expert"), if summary.mode == Some(Mode::Swap) { "replaced" } else { "taken out" });
    let mut sentences = match (&summary.together, best, summary.strongest.first()) {
        (Some(set), ..) if set.effect.kl.is_some() => together(set),
        (_, Some((kl, top)), _) if summary.cells == 1 => vec![
            format!("{} moves the predictions by {} of {} when it is {fate}.", name(top), a_kl(top), figure(kl)),
            top.effect.to_string(),
        ],
        (_, Some((kl, top)), _) => vec![
            format!(
                "{} matters most of the {cells} swept: when it is {fate}, the predictions move by {} of {}.",
                name(top),
                a_kl(top),
                figure(kl)
            ),
            top.effect.to_string(),
        ],
        (_, None, Some(top)) if top.reap.is_some() => vec![
            format!("{} has the largest REAP of {cells}, {}.", name(top), number(top.reap)),
            "Nothing was ablated: these are proxies, not effects.".into(),
        ],
        (None, ..) if summary.cells == 0 => vec!["The tables have what this part measured.".into()],
        _ => vec!["No effect was measured: no token of this corpus reached what was swept.".into()],
    };
    if let Some((_, top)) = best.filter(|_| !is_estimate) {
        let kl_in =
            |cells: &[Cell]| cells.iter().find(|cell| (cell.layer, cell.expert) == (top.layer, top.expert))?.effect.kl;
        if let Some(Figure(again)) = kl_in(&summary.confirmed) {
            let first =
                kl_in(&summary.strongest).map_or(String::new(), |kl| format!("{} at token scope, and ", figure(kl.0)));
            sentences
                .insert(1, format!("It was measured twice: its KL is {first}{} at sequence scope.", figure(again)));
        }
    }
    let corpus = format!("{} in {}", counted(summary.tokens, "scored token"), counted(summary.items, "item"));
    let how = summary.mode.zip(summary.scope).map(|(mode, scope)| format!(", in mode {mode} at {scope} scope"));
    sentences.push(format!("The sweep is over {corpus}{}.", how.unwrap_or_default()));
    if is_estimate {
        let checks: Vec<String> = summary.accuracy.iter().filter_map(accuracy).collect();
        let checks =
            if checks.is_empty() { "Nothing has checked them on this model.".into() } else { checks.join(" ") };
        sentences.push(format!("The map's effects are estimates from gradients. {checks}"));
    }
    if summary.scope == Some(Scope::Token) {
        let sampled = samples
            .map(|most| format!(" Its figures are estimates, each from at most {}.", counted(most, "sampled token")));
        sentences.push(format!(
            "Token scope understates an expert that acts through later tokens.{}",
            sampled.unwrap_or_default()
        ));
    }
    if summary.unobserved > 0 {
        let experts = counted(summary.unobserved, "expert");
        sentences.push(format!("The corpus says nothing about {experts}. Unobserved is not harmless."));
    }
    sentences
}

fn together(set: &Set) -> Vec<String> {
    let lead = format!("Taking out {} together moves the predictions by a KL of {}.", set.cells, number(set.effect.kl));
    let rank = |sets: usize, kind: &str, as_strong: Option<usize>, p_value: Option<f64>| {
        let others = counted(sets, "random set");
        Some(format!("The KL is as large in {} of {others}{kind} (p = {}).", as_strong?, figure(p_value?)))
    };
    let random = rank(set.random_sets, "", set.random_as_strong, set.p_value);
    let matched = rank(set.matched_sets, " matched in routing frequency", set.matched_as_strong, set.matched_p_value);
    [lead, set.effect.to_string()].into_iter().chain(random).chain(matched).collect()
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
