//! What jobs with the user's probes do before their own work: check everything, then make the folder.

use anyhow::Result;
use kengine_host::{Discard, PassKind, Probe, ProbeSet};
use serde_json::{Value as Json, json};

use crate::folder::{LOG_FILE, RunFolder};
use crate::input::{Corpus, Purpose};
use crate::passes::{ITEMS, PASSES};
use crate::probes::OwnProbe;
use crate::subject::Subject;
use crate::{Input, Reporter, Settings, probes, rerun};

/// What sets one job apart.
pub(crate) struct Outline<'a> {
    pub name: &'static str,
    pub purpose: Purpose,
    /// What it writes besides the tables `items` and `passes` and the probes' outputs.
    pub files: &'a [String],
    pub own_probes: &'a [OwnProbe],
    /// Its own fields of `run.json`.
    pub record: Json,
}

pub(crate) struct Job {
    pub subject: Subject,
    pub probes: Vec<Probe>,
    pub corpus: Corpus,
}

impl Job {
    /// The quick checks come first. Earlier results are not touched.
    pub fn check(settings: &Settings, input: &Input, outline: &Outline, reporter: &dyn Reporter) -> Result<Self> {
        let mut probes = settings.probes.load(outline.own_probes, reporter)?;
        settings.destination.check(&entries(settings, outline, &probes))?;

        let input = input.open()?;
        let subject = Subject::open(&settings.model, reporter)?;
        let corpus = input.read(&subject, outline.purpose, &mut probes, reporter)?;
        let mut job = Self { subject, probes, corpus };
        job.rehearse(outline.purpose)?;
        Ok(job)
    }

    pub fn create_folder(&self, settings: &Settings, outline: Outline) -> Result<RunFolder> {
        let entries = entries(settings, &outline, &self.probes);
        let facts = [
            json!({"command": settings.command}),
            self.subject.record(),
            json!({"probes": probes::record(&self.probes)?}),
            outline.record,
        ];
        let folder = RunFolder::create(&settings.destination, outline.name, &entries, &facts)?;
        rerun::keep(&folder, &self.corpus, &self.probes).map(|()| folder)
    }

    /// Lets throwaway instances of the probes refuse the run's options, or those of an item.
    fn rehearse(&mut self, purpose: Purpose) -> Result<()> {
        let kind = match purpose {
            Purpose::Generate { .. } => PassKind::Free,
            Purpose::Score => PassKind::Forced,
        };
        let mut rehearsal = ProbeSet::start(&self.probes, &self.subject.view, |_| Box::new(Discard))?;
        self.corpus.check_each(|item| {
            let pass = item.pass(item.index, 0, kind, &self.probes)?;
            self.probes.iter().try_for_each(|probe| probe.check_required(&pass))?;
            if item.options.is_empty() {
                return Ok(());
            }
            rehearsal.begin_pass(&pass)?;
            rehearsal.end_pass(&pass)
        })
    }
}

fn entries(settings: &Settings, outline: &Outline, probes: &[Probe]) -> Vec<String> {
    let mut entries = [outline.files, &[rerun::KEPT.into(), crate::report::WORDS_FILE.into()]].concat();
    entries.extend([ITEMS, PASSES].map(|table| settings.destination.format.file_name(table)));
    entries.extend(probes.first().map(|_| LOG_FILE.to_owned()));
    entries.extend(probes.iter().map(|probe| probe.name().to_owned()));
    entries
}
