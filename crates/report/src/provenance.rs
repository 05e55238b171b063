//! What produced a report: the command, the model and the probes.

use anyhow::Result;
use kengine_store::plan::Job;
use kengine_store::{ProbeRecord, RunRecord, label_text, shell_line};
use serde_json::Value as Json;

use crate::html::escaped;
use crate::summaries::{Comparison, Explanation, Side};

pub(crate) fn html(record: &RunRecord) -> Result<String> {
    let command = shell_line(record.recipe.as_ref().unwrap_or(&record.command));
    let (model, is_f32) = (record.model.clone().unwrap_or_default(), record.precision.as_deref() == Some("f32"));
    let comparison: Option<Comparison> = match record.job {
        Job::Compare => Some(record.summary_as()?),
        Job::Explain => Some(record.summary_as::<Explanation>()?.comparison),
        _ => None,
    };
    let mut facts = vec![
        ("Model", model.name),
        ("Revision", model.revision),
        ("Config SHA-256", model.config_sha256),
        ("Weights' fingerprint", model.weights_fingerprint),
        ("Compared with", record.against.as_ref().and_then(|model| model.name.clone())),
        ("Precision", record.precision.clone()),
        ("Device", record.device.map(|device| device.to_string())),
        // In f32 every kernel gives the same bits.
        ("Kernel", if is_f32 { None } else { record.kernel.clone() }),
        ("Corpus SHA-256", record.corpus_sha256.clone()),
        ("Reference", comparison.as_ref().map(|comparison| side(&comparison.reference))),
        ("Candidate", comparison.as_ref().map(|comparison| side(&comparison.candidate))),
    ];
    facts.extend(record.probes.iter().map(|probe| ("Probe", Some(describe(probe)))));
    facts.push(("kengine", record.kengine_version.clone()));
    let entry = |(title, value): (&str, Option<String>)| Some(format!("<dt>{title}</dt><dd>{}</dd>", escaped(&value?)));
    let facts: String = facts.into_iter().filter_map(entry).collect();
    Ok(format!(r#"<pre class="command">{}</pre><dl>{facts}</dl>"#, escaped(&command)))
}

fn side(Side { name, format, model, engine, precision }: &Side) -> String {
    let facts: Vec<&str> =
        [format].into_iter().chain(model).chain(engine).chain(precision).map(String::as_str).collect();
    format!("{name} ({})", facts.join(", "))
}

/// Spells each option that has a value as `KEY=VALUE`, and a list with commas, as the command line takes them.
pub(crate) fn options(probe: &ProbeRecord) -> Vec<String> {
    let spelt = |value: &Json| match value {
        Json::Array(list) if !list.is_empty() => list.iter().map(label_text).collect::<Vec<_>>().join(","),
        other => label_text(other),
    };
    let given = probe.options.iter().filter(|(_, value)| !value.is_null());
    given.map(|(key, value)| format!("{key}={}", spelt(value))).collect()
}

fn describe(probe @ ProbeRecord { name, declared_name, version, sha256, .. }: &ProbeRecord) -> String {
    let options: String = options(probe).iter().map(|option| format!(", {option}")).collect();
    let alias = if name == declared_name { String::new() } else { format!(" as {name}") };
    format!("{declared_name} {version}{alias}{options}, SHA-256 {sha256}")
}
