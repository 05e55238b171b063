//! `kengine patch`: puts a donor's values into a prompt's forward pass, to find where the model carries a fact.

mod item;
mod places;
mod tables;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kengine_base::setting::{LAYERS, POSITIONS};
use kengine_base::{Unit, counted};
use kengine_corpus::{Corpus, Item, OpenInput, Purpose};
use kengine_engine::ModelInfo;
use kengine_store::names::{ALIGNMENT, BASELINES, INPUTS_FOLDER, ITEMS, PATCHES, WORDS_FILE};
use kengine_store::plan::{PatchPlan, Plan};
use kengine_store::{Destination, Guard, RunFolder, Words};
use serde::Serialize;

pub use tables::PatchRow;

use crate::job::{in_folder, record_with_items};
use crate::measure::Untouched;
use crate::passes::write_items;
use crate::probes::OwnProbe;
use crate::{Session, kept};
use item::{Patcher, STEPS};
use places::{Place, Places};
use tables::{Aligned, Baselines};

const STRONGEST: usize = 10;
/// The probe holds one item's rows of the donor, and a component can address 4 GiB.
const MAX_KEPT_MIB: usize = 3072;
/// Below this gap between the prompt's and the donor's metric, a share of it says little.
const SMALL_GAP: f64 = 0.1;

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub out: String,
    pub items: u32,
    pub patches: usize,
    /// The number of patches that changed no value, because the donor had the prompt's own there.
    pub unchanged: usize,
    /// The metric after the prompt and after the donor, as means over the items.
    pub prompt_metric: f64,
    pub donor_metric: f64,
    /// The text of the first item's target token and of its contrast token.
    pub first_tokens: Option<[String; 2]>,
    /// The patches with the largest `recovered`, in either direction.
    pub strongest: Vec<Strong>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Strong {
    #[serde(flatten)]
    pub patch: PatchRow,
    /// The text of the prompt's token at that position.
    pub token: Option<String>,
}

pub fn patch(session: &Session, plan: &PatchPlan, destination: &Destination) -> Result<Summary> {
    let (guard, reporter) = (Guard::default(), session.reporter());
    let tables = [ITEMS, PATCHES, BASELINES, ALIGNMENT].map(|table| plan.format.file_name(table));
    let entries = [&tables[..], &[INPUTS_FOLDER.into(), WORDS_FILE.into()]].concat();
    let input = OpenInput::open(&plan.input, &guard)?;
    destination.check(&guard, &entries)?;
    let (model, (places, mut corpus)) = session.load_after(&plan.model, |encoder| {
        let (places, mut corpus) = (Places::new(plan, encoder.info)?, input.read(encoder, Purpose::Patch, &mut [])?);
        corpus.check_each(|item| check_size(item, &places, encoder.info))?;
        Ok((places, corpus))
    })?;
    model.protect(&guard)?;
    let probe = own_probe(plan, &places).load(session)?;
    let record = record_with_items(Plan::Patch(plan.clone()), &model, &corpus, std::slice::from_ref(&probe))?;
    corpus.report_notes(reporter);
    model.warn_of_rounding(reporter);
    in_folder(session, &guard, destination, &entries, record, |folder| {
        let untouched = Untouched::new(folder.path(), &model)?;
        let patcher =
            Patcher { model: &model, probe: &probe, places: &places, together: plan.together, untouched, reporter };
        walk(patcher, &mut corpus, folder)
    })
}

fn check_size(item: &Item, places: &Places, info: &ModelInfo) -> Result<()> {
    let rows: usize = places.all.iter().map(|place| if let Place::Experts(_) = place { info.top_k } else { 1 }).sum();
    let mib = (places.pairs(item)?.len() * rows * info.hidden_size * size_of::<f32>()) >> 20;
    ensure!(
        mib <= MAX_KEPT_MIB,
        "the donor's values take {mib} MiB, past the limit of {MAX_KEPT_MIB}: name fewer {LAYERS} or {POSITIONS}"
    );
    Ok(())
}

fn own_probe(plan: &PatchPlan, places: &Places) -> OwnProbe {
    let layers = |of_experts: bool| {
        let own = places.all.iter().filter(|place| matches!(place, Place::Experts(_)) == of_experts);
        let layers = BTreeSet::from_iter(own.filter_map(|place| place.layer()));
        layers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    };
    let options = vec![("sites", plan.sites.join(",")), ("layers", layers(false)), ("expert-layers", layers(true))];
    OwnProbe { name: "patch", options }
}

fn walk(mut patcher: Patcher, corpus: &mut Corpus, folder: &RunFolder) -> Result<Summary> {
    let (items, tokenizer, reporter) = (corpus.len(), patcher.model.tokenizer(), patcher.reporter);
    kept::keep(folder, corpus, &[])?;
    write_items(folder, corpus)?;
    Words::of(tokenizer, corpus.tokens()?).write(folder)?;
    let mut patch_table = folder.table(PATCHES, PatchRow::schema())?;
    let mut baseline_table = folder.table(BASELINES, Baselines::schema())?;
    let mut alignment_table = folder.table(ALIGNMENT, Aligned::schema())?;
    let mut summary = Summary { out: folder.path().display().to_string(), items, ..Summary::default() };
    let [mut small_gaps, mut blank_tokens, mut incomplete] = [const { Vec::new() }; 3];
    reporter.task_begins("Patching", Unit::Work, 0, u64::from(items) * STEPS);
    for item in corpus.items()? {
        let item = item?;
        let (baselines, rows) = patcher.run(&item)?;
        let [own, theirs] = [0, 1].map(|side| &item.sequences[side].tokens);
        for [position, donor_position] in patcher.places.pairs(&item)? {
            let (token, donor_token) = (own[position], theirs[donor_position]);
            alignment_table.push(&Aligned { item: item.index, position, token, donor_position, donor_token })?;
        }
        baseline_table.push(&baselines)?;
        rows.iter().try_for_each(|row| patch_table.push(row))?;
        let texts = tokenizer.and_then(|tokenizer| {
            Some([tokenizer.token_text(baselines.target)?, tokenizer.token_text(baselines.contrast)?])
        });
        small_gaps.extend(((baselines.donor - baselines.prompt).abs() < SMALL_GAP).then_some(item.index));
        blank_tokens.extend(texts.iter().flatten().any(|text| text.trim().is_empty()).then_some(item.index));
        incomplete.extend(patcher.places.misses_any(&item).then_some(item.index));
        summary.first_tokens = summary.first_tokens.or(texts);
        summary.add(baselines, rows, |position| tokenizer?.token_text(own[position]));
    }
    patch_table.close()?;
    baseline_table.close()?;
    alignment_table.close()?;

    let warnings = [
        (summary.unchanged == summary.patches)
            .then(|| "no patch changed any value, since the donor has the prompt's own values there".into()),
        about(
            &small_gaps,
            &format!("the donor's metric is within {SMALL_GAP} of the prompt's, so the recovered share says little"),
        ),
        about(
            &blank_tokens,
            "the first token of the target or the contrast is only white space: move that into the prompt and the \
             donor",
        ),
        about(&incomplete, "some of the named positions are not aligned with the donor, and are left out"),
    ];
    summary.warnings = warnings.into_iter().flatten().collect();
    summary.warnings.iter().for_each(|warning| reporter.note(&format!("warning: {warning}")));
    Ok(summary)
}

/// Words a warning that holds for these items, if there are any.
fn about(items: &[u32], warning: &str) -> Option<String> {
    match items {
        [] => None,
        [item] => Some(format!("in item {item} {warning}")),
        [first, others @ ..] => Some(format!("in item {first} and {} {warning}", counted(others.len(), "other"))),
    }
}

impl Summary {
    fn add(&mut self, baselines: Baselines, rows: Vec<PatchRow>, token_text: impl Fn(usize) -> Option<String>) {
        self.patches += rows.len();
        self.unchanged += rows.iter().filter(|row| !row.changed).count();
        self.prompt_metric += baselines.prompt / f64::from(self.items);
        self.donor_metric += baselines.donor / f64::from(self.items);
        let measured = rows.into_iter().filter(|row| row.changed && row.recovered.is_some());
        self.strongest.extend(measured.map(|patch| Strong { token: patch.position.and_then(&token_text), patch }));
        let size = |strong: &Strong| strong.patch.recovered.map_or(0.0, f64::abs);
        self.strongest.sort_by(|a, b| size(b).total_cmp(&size(a)));
        self.strongest.truncate(STRONGEST);
    }
}
