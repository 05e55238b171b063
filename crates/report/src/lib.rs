//! `report.html`: one page that shows a run folder, and needs nothing else.
//!
//! This crate is internal to kengine and its API is not stable.

mod finding;
mod html;
mod peaks;
mod provenance;
mod routes;
mod summaries;
mod sweep_finding;
mod tables;

use anyhow::{Context, Result};
use kengine_store::names::PRUNING_FILE;
use kengine_store::plan::Job;
use kengine_store::{StoredRun, Words, read_json};
use serde_json::json;

use html::escaped;

/// The Content-Security-Policy. Even if a script were injected into the page, it could load nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";
const STYLE: &str = include_str!("page/style.css");
const LIBRARY: &str = include_str!("page/vendor/plot.js");
const SCRIPT: &str = concat!(
    include_str!("page/dom.js"),
    include_str!("page/format.js"),
    include_str!("page/tokens.js"),
    include_str!("page/table.js"),
    include_str!("page/charts.js"),
    include_str!("page/routes.js"),
    include_str!("page/sweep.js"),
    include_str!("page/sets.js"),
    include_str!("page/compare.js"),
    include_str!("page/patch.js"),
    include_str!("page/jobs.js"),
    include_str!("page/main.js"),
);

/// Renders the page of a finished run, showing the routes of at most `tokens` tokens.
///
/// Nothing on the page says when, where or how fast the job ran, so equal results give equal pages.
pub fn page(run: &StoredRun, tokens: Option<usize>) -> Result<String> {
    let StoredRun { folder, record } = run;
    let (job, mut words) = (record.job, Words::read(folder)?);
    let summary = if job == Job::Prune { read_json(&folder.join(PRUNING_FILE))? } else { record.findings() };
    let peaks = peaks::gather(run, &mut words)?;
    let dumps = record.probes.iter().filter(|probe| probe.is_built_in(routes::PROBE));
    let routes: Vec<_> = dumps.map(|probe| routes::gather(run, &probe.name, tokens)).collect::<Result<_>>()?;

    let sentences = finding::sentences(record, &routes).with_context(|| folder.display().to_string())?;
    let (lead, rest) = sentences.split_first().context("there is no finding")?;
    let rest: String = rest.iter().map(|sentence| format!("<p>{}</p>", escaped(sentence))).collect();
    let data = json!({
           "job": job,
           "model": record.model,
    "against": record.against.as_ref().map(|model| &model.name),
           "summary": summary,
           "tables": tables::gather(run)?,
           "pieces": words.pieces,
           "routes": routes,
           "peaks": peaks,
           "contexts": words.contexts,
       });
    // In JSON a `<` can occur only inside a string, where escaping it keeps the data from closing its script tag.
    let data = data.to_string().replace('<', "\\u003c");
    let (lead, made) = (escaped(lead), provenance::html(record)?);
    Ok(format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}"><title>kengine {job}: {lead}</title>
<style>{STYLE}</style></head><body>
<header><p class="job">kengine {job}</p><h1>{lead}</h1>{rest}</header>
<main id="report"></main>
<footer><h2>How this was made</h2>{made}</footer>
<script type="application/json" id="data">{data}</script>
<script>{LIBRARY}</script>
<script>"use strict";
{SCRIPT}</script></body></html>
"#
    ))
}
