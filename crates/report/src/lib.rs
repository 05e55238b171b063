//! `report.html`: one page that shows a run folder, and needs nothing else.
//!
//! This crate is internal to kengine and its API is not stable.

mod finding;
mod html;
mod inputs;
mod packed;
mod provenance;
mod routes;
mod scored_text;
mod scripts;
mod summaries;
mod sweep;
mod tables;
mod warnings;

use std::fmt;

use anyhow::{Context, Result};
use kengine_store::names::PRUNING_FILE;
use kengine_store::plan::{Design, Job};
use kengine_store::{StoredRun, Words, read_json};
use serde::Serialize;
use serde_json::Value as Json;

use html::escaped;

/// The Content-Security-Policy. Even if a script were injected into the page, it could fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; img-src data:";
const STYLE: &str = include_str!("page/style.css");

/// All that the page's scripts draw from. `page/data/report.js` describes it for them.
#[derive(Serialize)]
struct Data {
    job: Job,
    against: Option<String>,
    summary: Json,
    tables: Vec<tables::Shown>,
    #[serde(flatten)]
    words: Words,
    routes: Vec<routes::Routes>,
    map: Option<sweep::Map>,
    text: Option<scored_text::ScoredText>,
}

impl Data {
    fn gather(run: &StoredRun, tokens: Option<usize>) -> Result<Self> {
        let StoredRun { folder, record } = run;
        let (job, words) = (record.job, Words::read(folder)?);
        let dumps = record.probes.iter().filter(|probe| probe.is_built_in(routes::PROBE));
        let has_map = |design: &&Design| design.together.is_none();
        Ok(Self {
            job,
            against: record.against.as_ref().and_then(|model| model.name.clone()),
            summary: if job == Job::Prune { read_json(&folder.join(PRUNING_FILE))? } else { record.findings() },
            tables: tables::gather(run)?,
            routes: dumps.map(|probe| routes::gather(run, &probe.name, tokens)).collect::<Result<_>>()?,
            map: record.sweep.as_ref().filter(has_map).map(|_| sweep::gather(run)).transpose()?.flatten(),
            text: (job == Job::Score).then(|| scored_text::gather(run, &words, tokens)).transpose()?,
            words,
        })
    }
}

/// A page that is ready to be written. Its data can take most of the process's memory, so it is never held as text too.
pub struct Page {
    /// All that comes before the data.
    opening: String,
    data: Data,
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"{}<script type="application/json" id="data">"#, self.opening)?;
        html::write_json(f, &self.data)?;
        writeln!(f, "</script></body></html>")
    }
}

/// Makes the page of a finished run, showing the text and the routes of at most `tokens` tokens.
///
/// Nothing on the page says when, where or how fast the job ran, so equal results give equal pages.
pub fn page(run: &StoredRun, tokens: Option<usize>) -> Result<Page> {
    let (data, record) = (Data::gather(run, tokens)?, &run.record);
    let place = || run.folder.display().to_string();
    let sentences = finding::sentences(record, &data.routes, data.map.as_ref()).with_context(place)?;
    let (lead, rest) = sentences.split_first().context("there is no finding")?;
    let rest: String = rest.iter().map(|sentence| format!("<p>{}</p>", escaped(sentence))).collect();
    let warnings = warnings::html(record).with_context(place)?;
    let (job, lead, made, imports) = (record.job, escaped(lead), provenance::html(record)?, scripts::import_map());
    let opening = format!(
        r##"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}"><title>kengine {job}: {lead}</title>
<style>{STYLE}</style></head><body>
<header><p class="job">kengine {job}</p><h1>{lead}</h1>{rest}{warnings}</header>
<main id="report"><p class="note">Drawing the charts and tables. They need JavaScript, and a browser from 2024 or later.</p></main>
<footer><h2>How this was made</h2>{made}</footer>
<script type="importmap">{imports}</script>
<script type="module">import "#page/main.js";</script>
"##
    );
    Ok(Page { opening, data })
}
