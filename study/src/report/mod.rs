//! `report.html`: one page that shows a run folder, and needs nothing else.

mod finding;
mod peaks;
mod provenance;
mod routes;
mod tables;
mod words;

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value as Json, json};

pub(crate) use words::{WORDS_FILE, Words};

use crate::folder::{findings, plain_file, read_record, replace, table_format};
use crate::printable;
use crate::prune::PRUNING_FILE;

pub(crate) const REPORT_FILE: &str = "report.html";
/// Even a page that something had slipped into could reach nothing.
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
    include_str!("page/compare.js"),
    include_str!("page/jobs.js"),
    include_str!("page/main.js"),
);

/// Writes a finished run's report again, with the routes of up to `tokens`, and returns its path.
pub fn report(folder: &Path, tokens: Option<usize>) -> Result<PathBuf> {
    let (record, name) = (read_record(folder)?, folder.display());
    ensure!(record["finished"] == true, "the run in {name} is unfinished: run its command again");
    write(folder, &record, tokens).map(|()| folder.join(REPORT_FILE))
}

/// Nothing on the page says when, where or how fast the job ran, so equal results give equal pages.
pub(crate) fn write(folder: &Path, record: &Json, tokens: Option<usize>) -> Result<()> {
    let (job, format) = (record["job"].as_str().context("the record names no job")?, table_format(record));
    ensure!(job == "record" || record["summary"].is_object(), "the record of {} has no summary", folder.display());
    let mut words = Words::read(folder)?;
    let summary = if job == "prune" { read_json(&folder.join(PRUNING_FILE))? } else { findings(&record["summary"]) };
    let peaks = peaks::gather(folder, record, &mut words)?;
    let probes = record["probes"].as_array().into_iter().flatten();
    let dumps = probes.filter(|probe| routes::is_route_dump(probe)).filter_map(|probe| probe["name"].as_str());
    let routes = dumps.map(|probe| routes::gather(folder, probe, &record["model"], format, tokens));
    let routes: Vec<_> = routes.collect::<Result<_>>()?;

    let [lead, rest @ ..] = &finding::sentences(record, &routes)[..] else { anyhow::bail!("there is no finding") };
    let rest: String = rest.iter().map(|sentence| format!("<p>{}</p>", escaped(sentence))).collect();
    let data = json!({
        "job": job,
        "model": record["model"],
        "summary": summary,
        "tables": tables::gather(folder, record)?,
        "pieces": words.pieces,
        "routes": routes,
        "peaks": peaks,
        "contexts": words.contexts,
    });
    // In JSON this letter can only be inside a string.
    let data = data.to_string().replace('<', "\\u003c");
    let (job, lead, made) = (escaped(job), escaped(lead), provenance::html(record));
    let page = format!(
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
    );
    replace(&folder.join(REPORT_FILE), page.as_bytes())
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_reader(BufReader::new(plain_file(path)?))?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// For between tags, not for attributes.
fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
