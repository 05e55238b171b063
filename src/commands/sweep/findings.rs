//! A sweep's summary, for the terminal.

use kengine_base::counted;
use kengine_store::caveats;
use kengine_store::plan::{Method, Scope};
use kengine_study::sweep::{Accuracy, Agreement, CellFigures, Contrast, Labelled, Summary};

use super::sets;
use crate::terminal::numbers::{BARS, MAX_BARS, figure, interval, percent, whole};
use crate::terminal::{columns, group_name};

/// The contrasts of all labels share about this many lines.
const MAX_CONTRASTS: usize = 30;

pub fn describe(summary: &Summary) -> String {
    let Summary { items, tokens, untouched_nll, unobserved, cells, scope, .. } = *summary;
    let is_estimate = summary.method == Some(Method::Gradient);
    let how = match summary.mode.zip(scope) {
        Some((mode, _)) if is_estimate => format!("Mode {mode}, estimated from gradients"),
        Some((mode, scope)) => format!("Mode {mode} at {scope} scope"),
        None => "Proxies only".into(),
    };
    let (items, tokens) = (counted(items, "item"), counted(tokens, "scored token"));
    let measure = if summary.map.iter().any(|row| row.basis().is_estimate()) {
        "estimated KL"
    } else if scope.is_some() {
        "KL"
    } else {
        "REAP"
    };
    let sections = [
        Some(format!(
            "{how}: {items}, {tokens}, an untouched NLL of {}.",
            figure(Some(untouched_nll).filter(|nll| !nll.is_nan()))
        )),
        summary.together.as_ref().map(sets::describe),
        map(&summary.map, measure),
        table(&format!("The strongest cells, by {measure}"), &summary.strongest),
        if is_estimate {
            checked("Measured exactly", &summary.confirmed, &summary.map)
        } else {
            table("Measured again at sequence scope", &summary.confirmed)
        },
        contrasts(summary, measure),
        agreement(&summary.agreement, measure),
        is_estimate.then(|| accuracy(&summary.accuracy)),
        caveats::unobserved(unobserved, cells).map(|caveat| caveat + "."),
        caveats::super_experts(&summary.unchecked_super_experts).map(|caveat| caveat + "."),
        noise(&summary.map),
        (scope == Some(Scope::Token)).then(|| format!("{}.", caveats::TOKEN_SCOPE)),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// Each bar stands for an eighth of the cells, so that one huge effect does not flatten the rest.
fn map(cells: &[CellFigures], measure: &str) -> Option<String> {
    let layers: Vec<&[CellFigures]> = cells.chunk_by(|a, b| a.cell.layer == b.cell.layer).collect();
    let mut sorted: Vec<f64> = cells.iter().filter_map(CellFigures::strength).collect();
    sorted.sort_by(f64::total_cmp);
    // The bars of a shard's layers would not line up.
    let experts = |cells: &[CellFigures]| cells.iter().map(|row| row.cell.expert).collect::<Vec<_>>();
    if sorted.len() < BARS.len()
        || layers.iter().any(|cells| experts(cells) != experts(layers[0]))
        || layers[0].len() > MAX_BARS
    {
        return None;
    }
    let bar = |value: f64| BARS[sorted.partition_point(|&other| other < value) * BARS.len() / sorted.len()];
    let mut rows = vec![["layer", "experts", "strongest", measure].map(str::to_owned)];
    for cells in layers {
        let measured = cells.iter().rev().filter_map(|row| Some((row.cell.expert, row.strength()?)));
        let strongest = measured.max_by(|a, b| a.1.total_cmp(&b.1));
        rows.push([
            cells[0].cell.layer.to_string(),
            cells.iter().map(|row| row.strength().map_or('·', bar)).collect(),
            whole(strongest.map(|(expert, _)| expert as f64)),
            figure(strongest.map(|(_, value)| value)),
        ]);
    }
    Some(format!("Each cell's rank by {measure}, in eighths (· is unobserved)\n{}", columns(&rows, "><>>")))
}

fn table(title: &str, cells: &[CellFigures]) -> Option<String> {
    // An estimate has no flips, and proxies have no effects at all.
    let alignment = match cells.first()?.method {
        Some(Method::Exact) => "<>>>>>>>",
        Some(Method::Gradient) => "<>>>>>>",
        None => "<>>>",
    };
    let titles = ["cell", "routed", "frequency", "REAP", "KL", "ΔNLL", "95% interval", "flips"].map(str::to_owned);
    let row = |CellFigures { cell, impact, proxies, .. }: &CellFigures| {
        [
            cell.to_string(),
            proxies.routed.to_string(),
            percent(proxies.frequency),
            figure(proxies.reap),
            figure(impact.kl),
            figure(impact.delta_nll),
            interval(impact.delta_nll_low, impact.delta_nll_high),
            whole(impact.flips),
        ]
    };
    let rows: Vec<_> = [titles].into_iter().chain(cells.iter().map(row)).collect();
    Some(format!("{title}\n{}", columns(&rows, alignment)))
}

fn noise(cells: &[CellFigures]) -> Option<String> {
    let pairs: Vec<(f64, f64)> = cells.iter().filter_map(|row| row.impact.kl.zip(row.impact.noise_kl)).collect();
    let largest = pairs.iter().map(|&(_, noise)| noise).reduce(f64::max)?;
    let within = pairs.iter().filter(|(kl, noise)| kl <= noise).count();
    Some(format!(
        "On this device the shape of a batch alone gives a KL of up to {}. {within} of {} cells are within their own \
         noise_kl.",
        figure(largest),
        pairs.len()
    ))
}

fn agreement(all: &[Agreement], measure: &str) -> Option<String> {
    let known = all.iter().filter(|row| row.effect == "kl" && row.spearman.is_some());
    let mut rows = vec![["proxy", "all cells", "within layers"].map(str::to_owned)];
    rows.extend(known.map(|row| [row.proxy.into(), rounded(row.spearman), rounded(row.spearman_within_layers)]));
    (rows.len() > 1).then(|| format!("Rank correlation (Spearman) with the {measure}\n{}", columns(&rows, "<>>")))
}

/// Sets each exact KL beside the estimate of the same cell.
fn checked(title: &str, cells: &[CellFigures], map: &[CellFigures]) -> Option<String> {
    let titles = ["cell", "estimated KL", "exact KL", "ΔNLL", "95% interval", "flips"].map(str::to_owned);
    let row = |CellFigures { cell, impact, .. }: &CellFigures| {
        [
            cell.to_string(),
            figure(map.iter().find(|row| row.cell == *cell).and_then(|row| row.impact.kl)),
            figure(impact.kl),
            figure(impact.delta_nll),
            interval(impact.delta_nll_low, impact.delta_nll_high),
            whole(impact.flips),
        ]
    };
    let rows: Vec<_> = [titles].into_iter().chain(cells.iter().map(row)).collect();
    cells.first().map(|_| format!("{title}\n{}", columns(&rows, "<>>>>>")))
}

fn accuracy(all: &[Accuracy]) -> String {
    if all.is_empty() {
        return format!("{}: --audit N measures N cells exactly.", caveats::UNCHECKED);
    }
    let titles = ["", "cells", "Spearman", "median ratio", "range of ratios"].map(str::to_owned);
    let row = |of: &Accuracy| {
        let range = format!("{} to {}", rounded(of.least_ratio), rounded(of.largest_ratio));
        [of.sample.into(), of.cells.to_string(), rounded(of.spearman), rounded(of.median_ratio), range]
    };
    let rows: Vec<_> = [titles].into_iter().chain(all.iter().map(row)).collect();
    format!("The estimated KL against the exact KL\n{}", columns(&rows, "<>>>>"))
}

fn contrasts(summary: &Summary, measure: &str) -> Option<String> {
    let all = &summary.contrasts;
    let is_check = |of: &Contrast| (Some(of.method), Some(of.scope)) != (summary.method, summary.scope);
    let groups: Vec<_> = all.chunk_by(|a, b| (&a.label, &a.value) == (&b.label, &b.value)).collect();
    let shown = (MAX_CONTRASTS / groups.len().max(1)).max(1);
    let row = |Labelled { label, value, figures: of }: &Labelled<Contrast>| {
        [
            if of.rank == 1 { group_name(label, value.as_deref()) } else { String::new() },
            format!("{}:{}", of.layer, of.expert),
            figure(of.kl),
            figure(of.rest_kl),
            figure(of.contrast),
            interval(of.contrast_low, of.contrast_high),
            if is_check(of) { "measured again, exactly".into() } else { String::new() },
        ]
    };
    let titles = ["", "cell", "KL there", "KL elsewhere", "contrast", "95% interval", ""].map(str::to_owned);
    let rows: Vec<_> =
        [titles].into_iter().chain(groups.iter().flat_map(|group| group.iter().take(shown)).map(row)).collect();
    let title = format!("The cells that matter more for some items than for the rest, by {measure}");
    all.first().map(|_| format!("{title}\n{}", columns(&rows, "<<>>>><")))
}

fn rounded(value: Option<f64>) -> String {
    value.map_or(figure(None), |value| format!("{value:.2}"))
}
