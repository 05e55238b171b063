//! A sweep's summary, for the terminal.

use kengine_base::counted;
use kengine_store::plan::Scope;
use kengine_study::sweep::{Agreement, CellFigures, Impact, Summary, Together};

use crate::terminal::columns;
use crate::terminal::numbers::{BARS, MAX_BARS, figure, interval, percent, whole};

pub fn describe(summary: &Summary) -> String {
    let Summary { items, tokens, untouched_nll, unobserved, cells, scope, .. } = *summary;
    let how =
        summary.mode.zip(scope).map_or("Proxies only".into(), |(mode, scope)| format!("Mode {mode} at {scope} scope"));
    let (items, tokens) = (counted(items, "item"), counted(tokens, "scored token"));
    let measure = if scope.is_some() { "KL" } else { "REAP" };
    let sections = [
        Some(format!("{how}: {items}, {tokens}, an untouched NLL of {}.", figure(untouched_nll))),
        summary.together.as_ref().map(together),
        map(&summary.map, measure),
        table(&format!("The strongest cells, by {measure}"), &summary.strongest),
        table("Measured again at sequence scope", &summary.confirmed),
        agreement(&summary.agreement),
        (unobserved > 0)
            .then(|| format!("{unobserved} of {cells} cells are unobserved: this corpus says nothing about them.")),
        noise(&summary.map),
        (scope == Some(Scope::Token))
            .then(|| "Token scope understates an expert that acts through later tokens.".into()),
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
    let has_effects = cells.first()?.scope.is_some();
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
    Some(format!("{title}\n{}", columns(&rows, if has_effects { "<>>>>>>>" } else { "<>>>" })))
}

fn noise(cells: &[CellFigures]) -> Option<String> {
    let pairs: Vec<(f64, f64)> = cells.iter().filter_map(|row| row.impact.kl.zip(row.impact.noise_kl)).collect();
    let largest = pairs.iter().map(|&(_, noise)| noise).reduce(f64::max)?;
    let within = pairs.iter().filter(|(kl, noise)| kl <= noise).count();
    Some(format!(
        "On this device the shape of a batch alone gives a KL of up to {}. {within} of {} cells are within their own noise_kl.",
        figure(largest),
        pairs.len()
    ))
}

fn agreement(all: &[Agreement]) -> Option<String> {
    let rounded = |value: Option<f64>| value.map_or(figure(None), |value| format!("{value:.2}"));
    let known = all.iter().filter(|row| row.effect == "kl" && row.spearman.is_some());
    let mut rows = vec![["proxy", "all cells", "within layers"].map(str::to_owned)];
    rows.extend(known.map(|row| [row.proxy.into(), rounded(row.spearman), rounded(row.spearman_within_layers)]));
    (rows.len() > 1).then(|| format!("Rank correlation (Spearman) with the KL\n{}", columns(&rows, "<>>")))
}

fn together(Together { set, random_sets, random_median_kl, random_as_strong, p_value }: &Together) -> String {
    let Impact { kl, delta_nll, delta_nll_low, delta_nll_high, flips, .. } = set.impact;
    if kl.is_none() {
        return format!("The set {} is unobserved: it changed no token of this corpus.", set.cells);
    }
    let rows = [
        ["KL", "ΔNLL", "95% interval", "flips"].map(str::to_owned),
        [figure(kl), figure(delta_nll), interval(delta_nll_low, delta_nll_high), whole(flips)],
    ];
    let rank = random_as_strong.map_or(String::new(), |count| {
        let (median, p_value) = (figure(*random_median_kl), figure(*p_value));
        format!(
            "\n\n{count} of {random_sets} random sets have as large a KL (p = {p_value}). Their median is {median}."
        )
    });
    format!("The set {}\n{}{rank}", set.cells, columns(&rows, ">>>>"))
}
