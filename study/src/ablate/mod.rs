//! `kengine ablate`: colibri's ablation harness, with its manifest and its output files.

mod manifest;
mod printf;
mod records;
mod staged;
mod trace;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kengine_host::{Discard, Limits, Pass, ProbeSet, Runtime};
use serde::Serialize;

use crate::ablation::{self, spell};
use crate::input::Sequence;
use crate::measure::Walker;
use crate::probes::load_built_in;
use crate::subject::Subject;
use crate::tap::Tap;
use crate::{Cell, InputSource, ModelSettings, Reporter, Unit};
use manifest::{Entry, Manifest};
use staged::{Staged, is_same_file};
use trace::Trace;

/// The warnings about cells that were never hit name this many items, and as many cells of each.
const NAMED: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schema {
    One,
    Two,
}

impl Schema {
    fn name(self) -> &'static str {
        if self == Self::One { "coli-ablate/1" } else { "coli-ablate/2" }
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub model: ModelSettings,
    pub manifest: InputSource,
    pub out: Option<PathBuf>,
    pub route_trace: Option<PathBuf>,
    pub schema: Schema,
    /// Whether earlier results in `out` may be replaced.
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
    /// The scored tokens.
    pub targets: usize,
    pub never_hit: Vec<NeverHit>,
}

impl Plan {
    fn check_files(&self) -> Result<()> {
        let manifest = if let InputSource::File(path) = &self.manifest { Some(path) } else { None };
        let files = [("manifest", manifest), ("output", self.out.as_ref()), ("route trace", self.route_trace.as_ref())];
        let files: Vec<_> = files.into_iter().filter_map(|(role, path)| Some((role, path?))).collect();
        for (index, (role, path)) in files.iter().enumerate() {
            for (other_role, other) in &files[..index] {
                ensure!(!is_same_file(path, other), "{} is both the {other_role} and the {role}", path.display());
            }
        }
        let holds_results = |path: &&Path| path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        if let Some(out) = self.out.as_deref().filter(holds_results) {
            ensure!(self.force, "{} holds earlier results: remove it, or add --force to replace them", out.display());
        }
        Ok(())
    }
}

pub fn ablate(plan: &Plan, reporter: &dyn Reporter) -> Result<Summary> {
    let (name, lines) = plan.manifest.open()?;
    plan.check_files()?;
    let mut subject = Subject::open(&plan.model, reporter)?;
    let Manifest { mut entries, totals } = Manifest::read(&name, lines, plan.schema, subject.info())?;
    let mut out = plan.out.as_deref().map(Staged::new).transpose()?;
    let mut trace_file = plan.route_trace.as_deref().map(Staged::new).transpose()?;
    let mut write = |text: &str| out.as_mut().map_or(Ok(()), |out| out.write(|to| to.write_all(text.as_bytes())));

    let runtime = Runtime::new(Limits::LIFTED)?;
    let mut probes = vec![ablation::load_probe(&runtime, None)?];
    probes.extend(trace_file.as_ref().map(|_| load_built_in(&runtime, "route-dump")).transpose()?);
    let misses = Tap::new("hits", ["layer", "expert", "hits"], BTreeMap::new(), |misses, [layer, expert, hits]| {
        misses.insert((layer as usize, expert as usize), hits == 0.0);
    });
    let trace = Trace::new();
    let mut hooks = ProbeSet::start(&probes, &subject.view, |probe| {
        if probe.name() == "ablate" { misses.around(Box::new(Discard)) } else { trace.outputs() }
    })?;

    let passes = (0..).zip(entries.read()?).map(|(index, entry)| {
        let entry = entry?;
        let sequence = Sequence { tokens: entry.tokens.clone(), prompt_length: entry.first_scored() };
        let pass = sequence.into_pass(index, ablation::pass_options(&probes[0], entry.our_mode(), &entry.cells)?);
        Ok((Pass { item_id: entry.item.to_string(), ..pass }, entry))
    });
    let (expert_layers, mut never_hit) = (subject.info().expert_layers.clone(), Vec::new());
    write(&plan.schema.header(&subject, &totals))?;
    let on_end = |pass: Pass, mut entry: Entry, targets: Vec<String>| {
        write(&(records::item_header(&entry) + &targets.concat()))?;
        let missed = std::mem::take(&mut *misses.state());
        entry.cells.retain(|cell| missed.get(&(cell.layer, cell.expert)) == Some(&true));
        if !entry.cells.is_empty() {
            never_hit.push(NeverHit { item: entry.item, cells: entry.cells });
        }
        trace_file.as_mut().map_or(Ok(()), |file| file.write(|to| trace.write(&pass, &expert_layers, to)))
    };
    reporter.task_begins("Ablating", Unit::Work, 0, totals.tokens as u64);
    Walker { subject: &mut subject, hooks: &mut hooks, untouched: None, feeds_last: true, reporter }.run(
        passes,
        |pass, scored, logits| plan.schema.target(&pass.item_id, scored, logits),
        on_end,
    )?;
    reporter.task_ends();
    hooks.finish()?;
    write(&plan.schema.footer(&totals))?;
    [trace_file, out].into_iter().flatten().try_for_each(Staged::publish)?;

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

fn warn(never_hit: &[NeverHit], reporter: &dyn Reporter) {
    for NeverHit { item, cells } in never_hit.iter().take(NAMED) {
        reporter
            .note(&format!("warning: item {item}: never hit, because no token chose them: {}", spell(cells, NAMED)));
    }
    if never_hit.len() > NAMED {
        let more = never_hit.len() - NAMED;
        reporter.note(&format!("warning: {more} more items have cells that were never hit; --json lists all"));
    }
}
