//! `kengine ablate`: colibri's ablation harness, with its manifest and its output files.

mod manifest;
mod printf;
mod records;
mod schema;
mod trace;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kengine_base::setting::{FORCE, JSON};
use kengine_base::{Reporter, Unit};
use kengine_corpus::open_lines;
use kengine_host::{Discard, Pass, ProbeSet};
use kengine_store::plan::ModelPlan;
use kengine_store::{Guard, OutputFile, Sequence};
use serde::Serialize;

pub use schema::Schema;

use crate::ablation::{self, spell};
use crate::measure::Walker;
use crate::probes::OwnProbe;
use crate::tap::Tap;
use crate::{Cell, Session};
use manifest::{Entry, Manifest};
use trace::Trace;

/// The warnings about cells that were never hit name this many items, and as many cells of each.
const NAMED: usize = 20;

#[derive(Clone, Debug)]
pub struct Plan {
    pub model: ModelPlan,
    /// The path of the manifest. `None` reads it from stdin.
    pub manifest: Option<PathBuf>,
    pub out: Option<PathBuf>,
    pub route_trace: Option<PathBuf>,
    pub schema: Schema,
    /// Whether files at `out` and `route_trace` may be replaced.
    pub force: bool,
}

#[derive(Debug, Serialize)]
pub struct NeverHit {
    pub item: i64,
    pub cells: Vec<Cell>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: Option<String>,
    pub route_trace: Option<String>,
    pub schema: &'static str,
    pub manifest_sha256: String,
    pub items: usize,
    /// The number of scored tokens.
    pub targets: usize,
    pub never_hit: Vec<NeverHit>,
}

pub fn ablate(session: &Session, plan: &Plan) -> Result<Summary> {
    let (guard, reporter) = (Guard::default(), session.reporter());
    let (name, lines) = open_lines(plan.manifest.as_deref(), "manifest", &guard)?;
    let mut out =
        plan.out.as_deref().map(|path| OutputFile::claim_new(&guard, "output", path, plan.force)).transpose()?;
    let mut trace_file = plan.route_trace.as_deref().map(|path| claim_trace(&guard, path, plan.force)).transpose()?;
    let model = session.load_guarded(&plan.model, &guard)?;
    let Manifest { mut entries, totals } = Manifest::read(&name, lines, plan.schema, model.info())?;
    if plan.schema == Schema::Two
        && let Some(why) = totals.objection(plan.manifest.as_deref())?
    {
        reporter.note(&format!("warning: colibri's checker will refuse {name}: {why}"));
    }
    reporter.outputs_opened();
    // An empty write shows before the work whether the trace can be written, as the header does for the records.
    trace_file.as_mut().map_or(Ok(()), |file| file.write(|_| Ok(())))?;
    let mut write = |text: &str| out.as_mut().map_or(Ok(()), |out| out.write(|to| to.write_all(text.as_bytes())));

    let mut probes = vec![ablation::load_probe(session, None)?];
    if trace_file.is_some() {
        probes.push(OwnProbe { name: "route-dump", options: Vec::new() }.load(session)?);
    }
    let misses = Tap::new("hits", ["layer", "expert", "hits"], BTreeMap::new(), |misses, [layer, expert, hits]| {
        misses.insert((layer as usize, expert as usize), hits == 0.0);
    });
    let trace = Trace::new();
    let mut hooks = ProbeSet::start(&probes, &model.view, |probe| {
        if probe.name() == "ablate" { misses.around(Box::new(Discard)) } else { trace.outputs() }
    })?;

    let passes = (0..).zip(entries.read()?).map(|(index, entry)| {
        let entry = entry?;
        let sequence = Sequence { tokens: entry.tokens.clone(), prompt_length: entry.first_scored() };
        let pass = sequence.into_pass(index, ablation::pass_options(&probes[0], entry.our_mode(), &entry.cells)?);
        Ok((Pass { item_id: entry.item.to_string(), ..pass }, entry))
    });
    let (expert_layers, mut never_hit) = (model.info().expert_layers.clone(), Vec::new());
    write(&plan.schema.header(&model, &totals))?;
    let on_end = |pass: Pass, mut entry: Entry, targets: Vec<String>| {
        write(&(records::item_header(&entry) + &targets.concat()))?;
        let missed = std::mem::take(&mut *misses.state());
        entry.cells.retain(|cell| missed.get(&(cell.layer, cell.expert)) == Some(&true));
        if !entry.cells.is_empty() {
            never_hit.push(NeverHit { item: entry.item, cells: entry.cells });
        }
        trace_file.as_mut().map_or(Ok(()), |file| file.write(|to| trace.write(&pass, &expert_layers, to)))
    };
    reporter.task_begins("Ablating", Unit::Tokens, 0, totals.tokens as u64);
    Walker { feeds_last: true, ..Walker::new(&model, &mut hooks, reporter) }.run_with_logits(
        passes,
        |pass, scored, logits| plan.schema.target(&pass.item_id, scored, logits),
        on_end,
    )?;
    reporter.task_ends();
    hooks.finish()?;
    write(&plan.schema.footer(&totals))?;
    [trace_file, out].into_iter().flatten().try_for_each(OutputFile::publish)?;

    warn(&never_hit, reporter);
    let shown = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
    Ok(Summary {
        out: shown(&plan.out),
        route_trace: shown(&plan.route_trace),
        schema: plan.schema.name(),
        manifest_sha256: totals.sha256,
        items: totals.items,
        targets: totals.targets,
        never_hit,
    })
}

/// Claims the file for the route trace. An earlier trace is overwritten, as colibri's scripts expect, but any other
/// file is the user's and needs `force`.
fn claim_trace(guard: &Guard, path: &Path, force: bool) -> Result<OutputFile> {
    OutputFile::claim(guard, "route trace", path, |found| {
        ensure!(
            force || trace::is_trace(found),
            "{} exists and is no route trace: remove it, or add {FORCE} to replace it",
            path.display()
        );
        Ok(())
    })
}

fn warn(never_hit: &[NeverHit], reporter: &dyn Reporter) {
    for NeverHit { item, cells } in never_hit.iter().take(NAMED) {
        reporter
            .note(&format!("warning: item {item}: never hit, because no token chose them: {}", spell(cells, NAMED)));
    }
    if never_hit.len() > NAMED {
        let more = never_hit.len() - NAMED;
        reporter.note(&format!("warning: {more} more items have cells that were never hit; {JSON} lists all"));
    }
}
