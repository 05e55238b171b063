//! What produced a report: the command, the model and the probes.

use serde_json::Value as Json;

use super::escaped;
use crate::input::label_text;
use crate::shard::without_flags;

/// They say only where and how fast a job ran.
const LEFT_OUT: [(&str, usize); 4] = [("--out", 1), ("--threads", 1), ("--force", 0), ("--json", 0)];

pub(super) fn html(record: &Json) -> String {
    let words: Vec<String> = without_flags(&record["command"], &LEFT_OUT).iter().map(|word| quoted(word)).collect();
    let (model, is_exact) = (&record["model"], record["precision"] == "f32");
    let mut facts = vec![
        ("Model", model["name"].clone()),
        ("Revision", model["revision"].clone()),
        ("Config SHA-256", model["config_sha256"].clone()),
        ("Weights' fingerprint", model["weights_fingerprint"].clone()),
        ("Precision", record["precision"].clone()),
        ("Device", record["device"].clone()),
        ("Kernel", if is_exact { Json::Null } else { record["kernel"].clone() }),
        ("Corpus SHA-256", record["corpus_sha256"].clone()),
    ];
    let comparison = record["summary"].get("comparison").unwrap_or(&record["summary"]);
    facts.extend(
        [("Reference", "reference"), ("Candidate", "candidate")].map(|(title, key)| (title, side(&comparison[key]))),
    );
    facts.extend(record["probes"].as_array().into_iter().flatten().map(|probe| ("Probe", describe(probe).into())));
    facts.push(("kengine", record["kengine_version"].clone()));
    let entry = |(title, value): (&str, Json)| format!("<dt>{title}</dt><dd>{}</dd>", escaped(&label_text(&value)));
    let facts: String = facts.into_iter().filter(|(_, value)| !value.is_null()).map(entry).collect();
    format!(r#"<pre class="command">{}</pre><dl>{facts}</dl>"#, escaped(&words.join(" ")))
}

fn side(side: &Json) -> Json {
    let facts: Vec<&str> =
        ["format", "model", "engine", "precision"].iter().filter_map(|key| side[key].as_str()).collect();
    side["name"].as_str().map(|name| format!("{name} ({})", facts.join(", "))).into()
}

fn describe(probe: &Json) -> String {
    let [name, declared, version, digest] =
        ["name", "declared_name", "version", "sha256"].map(|key| label_text(&probe[key]));
    let options = probe["options"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let options: String = options.map(|(key, value)| format!(", {key}={}", label_text(value))).collect();
    let alias = if name == declared { String::new() } else { format!(" as {name}") };
    format!("{declared} {version}{alias}{options}, SHA-256 {digest}")
}

/// For a POSIX shell.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "-_=+./:,@%".contains(letter));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
