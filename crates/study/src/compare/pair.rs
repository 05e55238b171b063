//! Two runs, checked to be of one model's shape and on the same tokens.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{FOLLOW, POSITIONS};
use kengine_engine::Kernel;
use kengine_recording::{Basis, EXPERTS, Hints, Positions, Run, Source, Trace, Walk, in_layer};
use kengine_store::plan::Side;
use serde::Serialize;

pub(crate) const SIDES: [&str; 2] = ["reference", "candidate"];

#[derive(Debug, Serialize)]
pub struct SideSummary {
    pub name: String,
    pub format: &'static str,
    pub model: Option<String>,
    pub engine: Option<String>,
    pub precision: Option<String>,
    pub items: usize,
    /// How the rows of a log or a trace were given their items and positions.
    pub mapping: Vec<String>,
}

pub(crate) struct Pair {
    /// The reference run, and then the candidate.
    pub runs: [Arc<Run>; 2],
    /// The length of the prompt, for items whose runs do not record it.
    prompt_length: Option<usize>,
    /// The kernel that computes the KL.
    pub kernel: Kernel,
}

/// An item that both runs have.
pub(crate) struct SharedItem<'a> {
    pub index: usize,
    pub walks: [&'a Walk; 2],
    pub traces: [Arc<Trace>; 2],
    pub kernel: Kernel,
    pub prompt_length: Option<usize>,
}

impl SharedItem<'_> {
    /// Converts a position to a decode position, which is 0 at the prompt's last token and negative before it.
    pub fn decode_position(&self, position: u32) -> Option<i64> {
        self.prompt_length.map(|length| i64::from(position) + 1 - length as i64)
    }

    /// Returns the token ids that both runs walked, if both record their tokens.
    pub fn tokens(&self) -> Option<&[u32]> {
        let (ours, theirs) = (self.walks[0].tokens.as_ref()?, self.walks[1].tokens.as_ref()?);
        Some(&ours[..ours.len().min(theirs.len())])
    }
}

impl Pair {
    pub fn open(reference: &Side, candidate: &Side, prompt_length: Option<usize>, kernel: Kernel) -> Result<Self> {
        let sides = [reference, candidate];
        let open = |index: usize| {
            let Side { path, positions, arm } = sides[index];
            let positions: Option<Positions> = positions.as_deref().map(str::parse).transpose().context(POSITIONS)?;
            let hints = Hints { positions: positions.as_ref(), arm: arm.as_deref(), is_reference: index == 0 };
            let run = Run::open(path, hints)?;
            ensure!(arm.is_none() || run.source == Source::StageLog, "{} is no stage log, so it has no arms", run.name);
            anyhow::Ok(run)
        };
        let mut runs = [open(0)?, open(1)?];
        let is_placed = |run: &Run| run.basis == Basis::User;
        ensure!(
            sides.iter().all(|side| side.positions.is_none()) || runs.iter().any(is_placed),
            "{POSITIONS} is not needed: both runs say where their rows stand"
        );
        let [reference, candidate] = &mut runs;
        fit(reference, candidate)?;
        fit(candidate, reference)?;
        let pair = Self { runs: runs.map(Arc::new), prompt_length, kernel };
        pair.check_shapes()?;
        pair.indices().try_for_each(|index| pair.check_tokens(&pair.item(index)?))?;
        Ok(pair)
    }

    pub fn reference(&self) -> &Arc<Run> {
        &self.runs[0]
    }

    pub fn candidate(&self) -> &Arc<Run> {
        &self.runs[1]
    }

    /// Returns a pair with the candidate on both sides.
    pub fn candidate_alone(&self) -> Self {
        Self { runs: [self.runs[1].clone(), self.runs[1].clone()], prompt_length: None, kernel: self.kernel }
    }

    pub fn names(&self) -> [&str; 2] {
        self.runs.each_ref().map(|run| run.name.as_str())
    }

    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.runs[0].walks.keys().copied().filter(|index| self.runs[1].walks.contains_key(index))
    }

    pub fn item(&self, index: usize) -> Result<SharedItem<'_>> {
        let walks = self.runs.each_ref().map(|run| &run.walks[&index]);
        let prompt_length = walks[0].prompt_length.or(walks[1].prompt_length).or(self.prompt_length);
        Ok(SharedItem {
            index,
            walks,
            kernel: self.kernel,
            traces: [self.runs[0].trace(index)?, self.runs[1].trace(index)?],
            prompt_length,
        })
    }

    pub fn summaries(&self) -> [SideSummary; 2] {
        self.runs.each_ref().map(|run| SideSummary {
            name: run.name.clone(),
            format: run.source.name(),
            model: run.model.name.clone(),
            engine: run.engine.clone(),
            precision: run.rounding.map(|rounding| rounding.name()),
            items: run.walks.len(),
            mapping: run.mapping.clone(),
        })
    }

    fn check_shapes(&self) -> Result<()> {
        self.runs[0].shape.check_same(&self.runs[1].shape, self.names())?;
        for (run, other) in [(&self.runs[0], &self.runs[1]), (&self.runs[1], &self.runs[0])] {
            let (Some(layers), Some(&first)) = (other.shape.layers, run.walks.keys().next()) else { continue };
            let trace = run.trace(first)?;
            let last =
                trace.stage_ids().iter().filter_map(|stage_id| stage_id.layer()).chain(trace.expert_layers()).max();
            if let Some(last) = last.filter(|&last| last >= layers) {
                bail!("different shapes: {} has a layer {last}, and {} has {layers} layers", run.name, other.name);
            }
        }
        Ok(())
    }

    fn check_tokens(&self, item: &SharedItem) -> Result<()> {
        let (index, [reference, candidate]) = (item.index, self.names());
        let lengths = item.walks.iter().map(|walk| walk.prompt_length).chain([self.prompt_length]).flatten();
        if let Some(other) = lengths.clone().find(|&length| Some(length) != item.prompt_length) {
            let first = item.prompt_length.unwrap_or(0);
            bail!("different tokens: the prompt of item {index} is said to have {first} tokens, and also {other}");
        }
        let [Some(ours), Some(theirs)] = item.walks.map(|walk| walk.tokens.as_ref()) else { return Ok(()) };
        let Some(position) = ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs) else { return Ok(()) };
        let decode_position = position as i64 - item.prompt_length.unwrap_or(0) as i64;
        let which = format!("{reference} has {} and {candidate} has {}", ours[position], theirs[position]);
        ensure!(
            decode_position >= 0,
            "different tokens: at position {position} in the prompt of item {index}, {which}"
        );
        // The tokens may differ if the candidate has only tokens, since it then has no rows that depend on them.
        ensure!(
            item.traces[1].is_empty(),
            "different tokens: at decode position {decode_position} of item {index}, {which}. \
             Record the candidate with {FOLLOW}, so that both walk the same tokens"
        );
        Ok(())
    }
}

/// Fills in what `run` does not record, such as its layer numbers or its item, from what `other` records.
fn fit(run: &mut Run, other: &Run) -> Result<()> {
    if let Some(stacked) = run.stacked_layers() {
        let first =
            |run: &Run| run.trace(run.walks.keys().next().copied().unwrap_or(0)).map(|trace| trace.expert_layers());
        // If both runs are stacked arrays, the one with more layers shows which layers are dense.
        let guide = if other.stacked_layers().is_some_and(|theirs| theirs <= stacked) { &*run } else { other };
        let found: Vec<usize> = first(guide)?.into_iter().collect();
        let expert_layers = guide.shape.expert_layers.clone().unwrap_or(found);
        let last =
            *expert_layers.last().with_context(|| format!("nothing to compare: {} has no routes", other.name))?;
        run.number_layers(guide.shape.layers.or(guide.stacked_layers()).unwrap_or(last + 1), &expert_layers)?;
    }
    let firsts = BTreeSet::from_iter(other.walks.values().map(|walk| walk.tokens.as_ref()?.first()));
    if let [Some(&first)] = Vec::from_iter(firsts)[..]
        && other.walks.len() > 1
    {
        run.restore_bos(first);
    }
    if let (Source::LlamaResults, Some(walk), Some(theirs)) = (run.source, run.walks.get_mut(&0), other.walks.get(&0)) {
        fit_results(walk, theirs);
    }
    match run.basis {
        Basis::Tokens => find_item(run, other),
        Basis::Custom => check_custom(run, other),
        _ => Ok(()),
    }
}

/// The walk of `llama-results` has no prompt and no last token of its own, so it takes those of the other side.
fn fit_results(walk: &mut Walk, other: &Walk) {
    let (Some(ours), Some(theirs)) = (&mut walk.tokens, &other.tokens) else { return };
    let last = ours.len() - 1;
    ours[last] = theirs.get(last).copied().unwrap_or(ours[last]);
    walk.prompt_length = other.prompt_length.filter(|&length| length <= last).or(walk.prompt_length);
}

fn find_item(run: &mut Run, other: &Run) -> Result<()> {
    let Some(Walk { tokens: Some(ours), prompt_length, .. }) = run.walks.values().next() else { return Ok(()) };
    let prompt = &ours[..ours.len().min(prompt_length.unwrap_or(0))];
    let fits = |walk: &Walk| {
        walk.prompt_length.is_none_or(|length| Some(length) == *prompt_length)
            && walk.tokens.as_ref().is_none_or(|theirs| theirs.iter().zip(prompt).all(|(a, b)| a == b))
    };
    let fitting: Vec<(&usize, &Walk)> = other.walks.iter().filter(|(_, walk)| fits(walk)).collect();
    match fitting[..] {
        [] => bail!("different tokens: {} has no item with the prompt that {} walks", other.name, run.name),
        [(_, Walk { tokens: None, .. }), _, ..] => {
            bail!("{} does not say which item it is: give {POSITIONS}", run.name)
        }
        [(&item, _), ..] => run.renumber(item),
    }
    Ok(())
}

/// Checks that the rows of `run` fit the items of `other`, because rows at the wrong items or positions would give
/// plausible but wrong figures.
fn check_custom(run: &Run, other: &Run) -> Result<()> {
    let is_array = run.source == Source::RoutedExperts;
    for (&item, walk) in &other.walks {
        let (trace, Some(prompt_length)) = (run.trace(item)?, walk.prompt_length) else { continue };
        ensure!(
            is_array || item == 0 || prompt_length > 1,
            "item {item} has a prompt of one token, which {} would not set apart: give {POSITIONS}",
            run.name
        );
        let Some(layer) = trace.expert_layers().pop_first() else { continue };
        let last = trace.series(&in_layer(layer, EXPERTS))?.and_then(|routes| routes.positions.last().copied());
        let (rows, fed) =
            (last.map_or(0, |last| last as usize + 1), walk.tokens.as_ref().map_or(0, |tokens| tokens.len() - 1));
        let hint = if is_array { "to say where it begins" } else { "if the prompt was read in parts" };
        ensure!(
            rows == prompt_length || rows >= if is_array { fed } else { prompt_length },
            "{} has {rows} rows for item {item}, whose prompt has {prompt_length} tokens: give {POSITIONS} {hint}",
            run.name
        );
    }
    Ok(())
}
