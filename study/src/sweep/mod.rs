//! `kengine sweep`: what each expert causes, over a corpus.

mod agreement;
mod at_cells;
mod baseline;
mod figures;
mod ledger;
mod plan;
mod rerun;
mod round;
mod runner;
mod sampler;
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
pub(crate) use stored::Stored;
pub use summary::{Summary, Together};
pub use tables::SetFigures;

use crate::folder::{PROGRESS, RunFolder};
use crate::input::{Corpus, Group, Purpose};
use crate::measure::Untouched;
use crate::passes::{ITEMS, write_items};
use crate::subject::Subject;
use crate::{Cell, Precisions, Reporter, ablation, counted, probes};
use plan::Target;
use round::{Round, Size};
use runner::Runner;
use sums::Ledgers;
use tables::Results;

/// Cells in the summary.
const STRONGEST: usize = 10;
const FEW_SAMPLES: usize = 30;

struct Sweep<'a> {
    design: &'a Design,
    subject: Subject,
    corpus: Corpus,
    groups: Vec<Group>,
    probes: [Probe; 2],
    /// Those of the map, which a test of sets does not have.
    cells: Vec<Cell>,
    targets: Vec<Target>,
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
    let mut targets = design.targets(subject.info())?;
    let mut corpus = input.read(&subject, Purpose::Score, &mut [], reporter)?;
    let groups = corpus.groups_by(&plan.by)?;

    let cells: Vec<Cell> = targets.iter().filter(|_| design.together.is_none()).map(|target| target.0[0]).collect();
    if design.proxies_only {
        targets.clear();
    }
    let probes = load_probes(design, &cells)?;
    let facts = [
        json!({"command": plan.command}),
        subject.record(),
        json!({
            "probes": probes::record(&probes)?,
            "sweep": design,
            "corpus_sha256": stored::write_corpus(&mut corpus, &mut std::io::sink())?,
        }),
    ];
    let fingerprint = fingerprint(&facts, &subject);
    let (folder, resumed) = RunFolder::resume_or_create(destination, "sweep", &entries, &facts, &fingerprint)?;
    if resumed {
        reporter.note(&format!("Resuming the unfinished sweep in {}", folder.path().display()));
    }
    crate::rerun::keep(&folder, &corpus, &[])?;
    let sweep = Sweep { design, subject, corpus, groups, probes, cells, targets, reporter };
    folder.conclude(|folder| Ok(Summary { resumed, ..sweep.run(folder, &fingerprint)? }))
}

fn entries(Plan { design, destination, by, .. }: &Plan) -> Vec<String> {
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
    tables.chain([stored::SWEEP_FILE, stored::CORPUS_FILE, PROGRESS, crate::rerun::KEPT].map(str::to_owned)).collect()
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
        let Self { design, mut subject, mut corpus, groups, probes, cells, targets, reporter } = self;
        write_items(folder, &mut corpus)?;
        let sizes: Vec<Size> =
            corpus.items()?.map(|item| Ok(Size::of(item?.true_sequence()))).collect::<Result<_>>()?;
        let (sizes, size) = (&sizes[..], Size::total(&sizes));
        let ledgers = &Ledgers::open(folder, fingerprint, sizes.len())?;
        let main = Round {
            title: "Sweeping",
            targets: &targets,
            scope: design.scope,
            samples: design.samples,
            effects: &ledgers.effects,
        };
        let confirming = Round {
            title: "Confirming",
            scope: Scope::Sequence,
            samples: None,
            effects: &ledgers.confirmations,
            ..main
        };
        let share = design.confirm.min(targets.len()) as f64 / targets.len().max(1) as f64;
        // Which cells will be the strongest is not known yet.
        let later = if share > 0.0 { 1.0 + share * confirming.costs(size, &subject).iter().sum::<f64>() } else { 0.0 };
        let runs = 1.0 + f64::from(design.samples.is_some()) + main.costs(size, &subject).iter().sum::<f64>() + later;
        announce(design, cells.len().max(targets.len()), sizes, runs, reporter);
        if !targets.is_empty() {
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

        let strongest = strongest_targets(&main, design.confirm)?;
        let again = Round { targets: &strongest, ..confirming };
        if !strongest.is_empty() {
            runner.run(&again, 0.0, &mut corpus)?;
        }

        let results = Results { folder, design, ledgers, sizes, groups: &groups };
        let (mut map, together) = match design {
            Design { together: Some(_), .. } => (Vec::new(), Together::of(&results.write_sets(&main)?)),
            Design { proxies_only: true, .. } => (results.write_cells(&cells, &[])?, None),
            _ => (results.write_cells(&cells, &[&main, &again])?, None),
        };
        stored::write(folder, &mut corpus, &map)?;
        let confirmed = map.split_off(cells.len());
        let has_effects = !map.is_empty() && !design.proxies_only;
        Ok(Summary {
            out: folder.path().display().to_string(),
            mode: (!design.proxies_only).then_some(design.mode),
            scope: (!design.proxies_only).then_some(design.scope),
            items: sizes.len(),
            tokens: size.scored,
            untouched_nll: ledgers.nll.row(0)?.as_flattened().iter().sum::<f64>() / size.scored as f64,
            resumed: false,
            cells: map.len(),
            unobserved: map.iter().filter(|row| row.unobserved).count(),
            strongest: summary::largest(map.iter().map(CellFigures::strength), STRONGEST)
                .into_iter()
                .map(|at| map[at])
                .collect(),
            confirmed,
            agreement: if has_effects { agreement::write_agreement(folder, &map)? } else { Vec::new() },
            together,
            map,
        })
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

/// By KL, strongest first.
fn strongest_targets(round: &Round, count: usize) -> Result<Vec<Target>> {
    let total_kl = |target: usize| {
        let effects = round.effects.row(target)?;
        let total =
            effects.iter().map(|effect| effect.kl).sum::<f64>() * figures::sampling_weight(&effects, round.scope);
        Ok(effects.iter().any(|effect| effect.rerun > 0.0).then_some(total))
    };
    let totals: Vec<_> = (0..round.targets.len()).filter(|_| count > 0).map(total_kl).collect::<Result<_>>()?;
    Ok(summary::largest(totals.into_iter(), count).into_iter().map(|index| round.targets[index].clone()).collect())
}
