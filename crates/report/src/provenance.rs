//! What produced a report: the command, the model and the probes.

use anyhow::Result;
use kengine_store::plan::Job;
use kengine_store::{ProbeRecord, RunRecord, label_text};

use crate::html::escaped;
use crate::summaries::{Comparison, Explanation, Side};

pub(crate) fn html(record: &RunRecord) -> Result<String> {
    let words: Vec<String> =
        record.recipe.as_ref().unwrap_or(&record.command).iter().map(|word| quoted(word)).collect();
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
    Ok(format!(r#"<pre class="command">{}</pre><dl>{facts}</dl>"#, escaped(&words.join(" "))))
}

fn side(Side { name, format, model, engine, precision }: &Side) -> String {
    let facts: Vec<&str> =
        [format].into_iter().chain(model).chain(engine).chain(precision).map(String::as_str).collect();
    format!("{name} ({})", facts.join(", "))
}

fn describe(ProbeRecord { name, declared_name, version, sha256, options, .. }: &ProbeRecord) -> String {
    let options = options.iter().filter(|(_, value)| !value.is_null());
    let options: String = options.map(|(key, value)| format!(", {key}={}", label_text(value))).collect();
    let alias = if name == declared_name { String::new() } else { format!(" as {name}") };
    format!("{declared_name} {version}{alias}{options}, SHA-256 {sha256}")
}

/// Quotes a word for a POSIX shell.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "-_=+./:,@%".contains(letter));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
