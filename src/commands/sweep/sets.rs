//! A test of a set of cells, for the terminal.

use kengine_study::sweep::{Impact, Labelled, Standing, Together};

use crate::terminal::numbers::{figure, interval, percent, whole};
use crate::terminal::{columns, group_name};

pub fn describe(Together { whole: all, labels }: &Together) -> String {
    let Impact { kl, delta_nll, delta_nll_low, delta_nll_high, flips, .. } = all.set.impact;
    if kl.is_none() {
        return format!("The set {} is unobserved: it changed no token of this corpus.", all.set.cells);
    }
    let rows = [
        ["KL", "ΔNLL", "95% interval", "flips"].map(str::to_owned),
        [figure(kl), figure(delta_nll), interval(delta_nll_low, delta_nll_high), whole(flips)],
    ];
    let rank = |kind: &str, sets: usize, as_strong: Option<usize>, p_value: Option<f64>, median: Option<f64>| {
        let (p_value, median) = (figure(p_value), figure(median));
        Some(format!("{} of {sets} {kind} have as large a KL (p = {p_value}). Their median is {median}.", as_strong?))
    };
    let frequencies = all.set.frequency.map(|own| {
        let [own, random, matched] =
            [Some(own), all.random_median_frequency, all.matched_median_frequency].map(percent);
        format!(
            "Its experts get {own} of the tokens each. The median random set has {random}, and the median matched set \
             {matched}."
        )
    });
    let lines = [
        rank("random sets", all.random_sets, all.random_as_strong, all.p_value, all.random_median_kl),
        rank(
            "sets matched in frequency",
            all.matched_sets,
            all.matched_as_strong,
            all.matched_p_value,
            all.matched_median_kl,
        ),
        frequencies,
    ];
    let sections = [
        format!("The set {}\n{}", all.set.cells, columns(&rows, ">>>>")),
        lines.into_iter().flatten().collect::<Vec<_>>().join("\n"),
        by_label(labels),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn by_label(labels: &[Labelled<Standing>]) -> String {
    let titles = ["", "KL", "random median", "p", "matched median", "p"].map(str::to_owned);
    let row = |Labelled { label, value, figures: of }: &Labelled<Standing>| {
        let figures = [of.set.impact.kl, of.random_median_kl, of.p_value, of.matched_median_kl, of.matched_p_value];
        [group_name(label, value.as_deref())].into_iter().chain(figures.map(figure)).collect()
    };
    let rows: Vec<Vec<String>> = [titles.to_vec()].into_iter().chain(labels.iter().map(row)).collect();
    if labels.is_empty() { String::new() } else { columns(&rows, "<>>>>>") }
}
