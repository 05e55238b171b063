//! The warnings that the terminal gave about a job's input and figures, for those who see only the page.

use anyhow::Result;
use kengine_store::plan::{Design, Job, Scope};
use kengine_store::{RunRecord, caveats};

use crate::html::escaped;
use crate::summaries::{Sweep, Warned};

pub(crate) fn html(record: &RunRecord) -> Result<String> {
    let entry = |warning: &String| format!("<li>{}</li>", escaped(&sentence(warning)));
    let entries: String = of(record)?.iter().map(entry).collect();
    Ok(if entries.is_empty() {
        entries
    } else {
        format!(r#"<ul class="caution" aria-label="Warnings">{entries}</ul>"#)
    })
}

/// A warning that begins with the name of a file or a precision keeps that name as it is spelt.
fn sentence(warning: &str) -> String {
    let mut sentence = format!("{warning}.");
    let begins_with_word = warning.bytes().find(|byte| !byte.is_ascii_lowercase()) == Some(b' ');
    if begins_with_word {
        sentence[..1].make_ascii_uppercase();
    }
    sentence
}

fn of(record: &RunRecord) -> Result<Vec<String>> {
    let (own, measures_effects) = match (record.job, &record.sweep) {
        (Job::Sweep, Some(design)) => (of_sweep(design, &record.summary_as()?), !design.proxies_only),
        (Job::Score, _) => (Vec::new(), record.probes.iter().any(|probe| probe.writes)),
        (Job::Patch | Job::Prune, _) => (record.summary_as::<Warned>()?.warnings, record.job == Job::Patch),
        _ => (Vec::new(), false),
    };
    let rounding = record.precision.as_deref().filter(|_| measures_effects).and_then(caveats::rounding);
    Ok(record.input_warnings.iter().cloned().chain(rounding).chain(own).collect())
}

fn of_sweep(design: &Design, summary: &Sweep) -> Vec<String> {
    let frequencies = summary.together.as_ref().and_then(|set| set.frequency.zip(set.matched_median_frequency));
    let warnings = [
        (design.is_estimate() && summary.accuracy.is_empty()).then(|| caveats::UNCHECKED.into()),
        caveats::few_samples(design),
        (design.scope == Scope::Token).then(|| caveats::TOKEN_SCOPE.into()),
        caveats::super_experts(&summary.unchecked_super_experts),
        caveats::unobserved(summary.unobserved, summary.cells),
        frequencies.and_then(|(given, matched)| caveats::poorly_matched(given, matched)),
    ];
    warnings.into_iter().flatten().collect()
}
