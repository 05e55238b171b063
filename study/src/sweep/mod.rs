//! `kengine sweep`: what each expert causes, over a corpus.

mod agreement;
mod at_cells;
mod baseline;
mod conclusion;
mod figures;
mod ledger;
mod plan;
mod rerun;
mod round;
mod runner;
mod sampler;
mod shards;
mod stored;
mod summary;
mod sums;
mod tables;

use anyhow::Result;
use kengine_engine::hex;
use kengine_host::{Limits, Probe, Runtime};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

pub use agreement::Agreement;
pub use figures::{CellFigures, Impact, Proxies};
pub use plan::{Design, Plan, Scope};
pub(crate) use shards::merge;
pub(crate) use stored::{CORPUS_FILE, Stored};
pub use summary::{Summary, Together};
pub(crate) use tables::CELL_ITEMS;
pub use tables::SetFigures;

use crate::folder::{PROGRESS, RunFolder};
use crate::input::{Corpus, Group, Purpose};
use crate::measure::Untouched;
use crate::passes::{ITEMS, write_items};
use crate::report::{WORDS_FILE, Words};
use crate::shard::PART;
use crate::subject::Subject;
use crate::{Cell, Precisions, Reporter, ablation, counted, probes};
use conclusion::Conclusion;
use plan::Target;
use round::{Round, Size};
use runner::Runner;
use sums::Ledgers;

const FEW_SAMPLES: usize = 30;
/// Costs are shared out as whole numbers, in these parts of a plain run.
const COST_STEPS: f64 = 1e9;

/// All targets of a sweep, or those of a shard.
struct Work {
    targets: Vec<Target>,
    /// Of each in the whole sweep.
    numbers: Vec<usize>,
}

impl Work {
    fn select(&self, indices: &[usize]) -> Self {
        let (targets, numbers) =
            indices.iter().map(|&index| (self.targets[index].clone(), self.numbers[index])).unzip();
        Self { targets, numbers }
    }

    /// Those of the map, which a test of sets does not have.
    fn cells(&self, design: &Design) -> Vec<Cell> {
        self.targets.iter().filter(|_| design.together.is_none()).map(|target| target.0[0]).collect()
    }

    fn main_round<'a>(&'a self, design: &Design, ledgers: &'a Ledgers) -> Round<'a> {
        let targets = if design.proxies_only { &[][..] } else { &self.targets };
        Round { title: "Sweeping", targets, scope: design.scope, samples: design.samples, effects: &ledgers.effects }
    }
}

struct Sweep<'a> {
    plan: &'a Plan,
    subject: Subject,
    corpus: Corpus,
    sizes: Vec<Size>,
    groups: Vec<Group>,
    probes: [Probe; 2],
    work: Work,
    reporter: &'a dyn Reporter,
}

pub fn sweep(plan: &Plan, reporter: &dyn Reporter) -> Result<Summary> {
    let (design, destination) = (&plan.design, &plan.destination);
    design.check()?;
    let entries = entries(plan);
    if !destination.may_resume() {
        destination.check(&entries)?;
    }
    let input = plan.input.open()?;
    let subject = Subject::open(&plan.model, reporter)?;
    let targets = design.targets(subject.info())?;
    let mut corpus = input.read(&subject, Purpose::Score, &mut [], reporter)?;
    let (groups, sizes) = (corpus.groups_by(&plan.by)?, Size::of_each(&mut corpus)?);

    let mut work = Work { numbers: (0..targets.len()).collect(), targets };
    let probes = load_probes(design, &work.cells(design))?;
    let mut facts = [
        json!({"command": plan.command}),
        subject.record(),
        json!({
            "probes": probes::record(&probes)?,
            "sweep": design,
            "corpus_sha256": stored::write_corpus(&mut corpus, &mut std::io::sink())?,
        }),
    ];
    if let Some(shard) = plan.shard {
        let costs = round::costs(&work.targets, design.scope, design.samples, Size::total(&sizes), &subject);
        work = work.select(&shard.dealt(&costs.iter().map(|cost| (cost * COST_STEPS) as u64).collect::<Vec<_>>()));
        facts[2]["shard"] = shard.record(&mut corpus, &plan.by)?;
    }
    let fingerprint = fingerprint(&facts, &subject);
    let (folder, resumed) = RunFolder::resume_or_create(destination, "sweep", &entries, &facts, &fingerprint)?;
    if resumed {
        reporter.note(&format!("Resuming the unfinished sweep in {}", folder.path().display()));
    }
    crate::rerun::keep(&folder, &corpus, &[])?;
    let sweep = Sweep { plan, subject, corpus, sizes, groups, probes, work, reporter };
    folder.conclude(|folder| Ok(Summary { resumed, ..sweep.run(folder, &fingerprint)? }))
}

fn entries(Plan { design, destination, by, shard, .. }: &Plan) -> Vec<String> {
    let (is_map, has_effects, has_labels) = (design.together.is_none(), !design.proxies_only, !by.is_empty());
    let tables = [
        (ITEMS, true),
        (tables::CELLS, is_map),
        (tables::CELLS_BY_LABEL, is_map && has_labels),
        (tables::CELL_ITEMS, is_map && has_effects),
        (agreement::AGREEMENT, is_map && has_effects),
        (tables::SETS, !is_map),
        (tables::SETS_BY_LABEL, !is_map && has_labels),
    ];
    let tables =
        tables.into_iter().filter(|&(_, is_written)| is_written).map(|(name, _)| destination.format.file_name(name));
    let files = [stored::SWEEP_FILE, CORPUS_FILE, WORDS_FILE, PROGRESS, crate::rerun::KEPT]
        .into_iter()
        .chain(shard.map(|_| PART));
    tables.chain(files.map(str::to_owned)).collect()
}

fn load_probes(design: &Design, cells: &[Cell]) -> Result<[Probe; 2]> {
    let runtime = Runtime::new(Limits::LIFTED)?;
    let mut statistics = probes::load_built_in(&runtime, "expert-stats")?;
    let layers = cells.chunk_by(|a, b| a.layer == b.layer).map(|cells| cells[0].layer.to_string());
    statistics.set("layers", &layers.collect::<Vec<_>>().join(","))?;
    Ok([ablation::load_probe(&runtime, Some(design.mode))?, statistics])
}

/// Of all that the ledgers' sums depend on. What changes no bit may differ when a sweep is resumed.
fn fingerprint([_, record, own]: &[Json; 3], subject: &Subject) -> String {
    let mut fields = vec!["precision", "device"];
    if subject.settings.placement.precisions != Precisions::F32 {
        fields.push("kernel");
    }
    if subject.is_noisy() {
        fields.extend(["threads", "batch_tokens"]);
    }
    let numerics: Vec<&Json> = fields.into_iter().map(|field| &record[field]).collect();
    let decisive = json!([env!("CARGO_PKG_VERSION"), format!("{:?}", subject.identity), numerics, own]);
    hex(&Sha256::digest(decisive.to_string())[..16])
}

impl Sweep<'_> {
    fn run(self, folder: &RunFolder, fingerprint: &str) -> Result<Summary> {
        let Self { plan, mut subject, mut corpus, sizes, groups, probes, work, reporter } = self;
        let (design, sizes, size, cells) = (&plan.design, &sizes[..], Size::total(&sizes), work.cells(&plan.design));
        write_items(folder, &mut corpus)?;
        Words::of(subject.view.tokenizer.as_deref(), corpus.tokens()?).write(folder)?;
        let ledgers = &Ledgers::open(&folder.path().join(PROGRESS), fingerprint, sizes.len())?;
        let main = work.main_round(design, ledgers);
        let share = design.confirm.min(main.targets.len()) as f64 / main.targets.len().max(1) as f64;
        // Which cells will be the strongest is not known yet.
        let all_confirmed: f64 = Round::confirming(main.targets, ledgers).costs(size, &subject).iter().sum();
        let later = if share > 0.0 { 1.0 + share * all_confirmed } else { 0.0 };
        let runs = 1.0 + f64::from(design.samples.is_some()) + main.costs(size, &subject).iter().sum::<f64>() + later;
        announce(design, work.targets.len(), sizes, runs, reporter);
        if !main.targets.is_empty() {
            subject.warn_of_rounding(reporter);
        }
        let untouched = Untouched::new(folder.path())?;
        let control = subject.is_noisy().then(|| Untouched::new(folder.path())).transpose()?;
        let mut runner = Runner {
            subject: &mut subject,
            sizes,
            design,
            cells: &cells,
            probes: &probes,
            ledgers,
            untouched,
            control,
            reporter,
        };
        runner.run(&main, later, &mut corpus)?;

        let confirmed = &conclusion::strongest(&main, design.confirm)?;
        if !confirmed.is_empty() {
            runner.run(&Round::confirming(&work.select(confirmed).targets, ledgers), 0.0, &mut corpus)?;
        }
        let mut summary = Conclusion { design, work: &work, confirmed, ledgers, sizes, groups: &groups }
            .write(folder, &mut corpus)?;
        if plan.shard.is_some() {
            shards::keep(folder, design, &work, confirmed, ledgers, &mut corpus)?;
            // A set's rank among only some of the others would mislead.
            summary.together = None;
        }
        Ok(summary)
    }
}

fn announce(design: &Design, targets: usize, sizes: &[Size], runs: f64, reporter: &dyn Reporter) {
    let what = match design {
        Design { proxies_only: true, .. } => format!("The proxies of {}", counted(targets, "cell")),
        Design { together: Some(_), scope, .. } => format!("{} at {scope} scope", counted(targets, "set")),
        Design { scope, .. } => format!("{} at {scope} scope", counted(targets, "cell")),
    };
    let corpus = format!("{} in {}", counted(Size::total(sizes).fed, "token"), counted(sizes.len(), "item"));
    reporter.note(&format!("{what}, on {corpus}: an estimated cost of {runs:.1} plain runs over the corpus."));
    if design.samples.is_some_and(|samples| samples < FEW_SAMPLES) {
        reporter.note(&format!("warning: under {FEW_SAMPLES} samples, the intervals are too narrow"));
    }
}
