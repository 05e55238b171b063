//! Says what a sweep would cost. It needs only the model's config, and writes nothing.

use anyhow::Result;
use kengine_corpus::{Encoder, OpenInput, Purpose};
use kengine_engine::{Description, Overview, Tokenizer};
use kengine_store::plan::{InputSource, Method, Source, SweepPlan};
use kengine_store::{Format, Guard};
use serde::Serialize;

use super::cost::Costs;
use super::ledger::record_bytes;
use super::round::{GROUPS_IN_BATCH, Size};
use super::targets::{self, Target};
use crate::{Session, gradients, locate};

/// Without an input, the forecast is for this many items of this many tokens, which is about a million in all.
const ASSUMED_ITEMS: usize = 2000;
const ASSUMED_LENGTH: usize = 500;

/// A layer's pass holds about this many matrices as wide as the residual stream, beside those of its experts.
const STATES_IN_LAYER: usize = 12;

/// The backward pass plays this many losses at once, and the head gives the logits of this many rows at once.
const LOSSES_AT_ONCE: usize = 4;
const HEAD_ROWS: usize = 96;

/// The program, its probes and the tokenizer take about this much memory.
const BASE_BYTES: usize = 200 << 20;

#[derive(Debug, Serialize)]
pub struct Forecast {
    pub method: Method,
    /// The number of cells, or of sets.
    pub cells: usize,
    pub items: usize,
    /// The number of tokens that a plain run feeds to the model.
    pub tokens: usize,
    /// That number is `counted` by the model's tokenizer, `estimated` without one, or `assumed` without an input.
    pub tokens_are: &'static str,
    /// The work in plain runs over the corpus. This and the next field are one shard's, if the plan has shards.
    pub passes: f64,
    /// The floating-point operations in the products with weights.
    pub flops: f64,
    /// The memory beside the weights, which are mapped and need not fit.
    pub memory_bytes: usize,
    pub weights_bytes: Option<usize>,
    /// The most that the run folder holds at any time.
    pub disk_bytes: usize,
    /// The passes of the gradient method, if this is an exact map of over 100.
    pub gradient_passes: Option<f64>,
}

pub fn dry_run(session: &Session, plan: &SweepPlan) -> Result<Forecast> {
    let design = &plan.design;
    design.check()?;
    plan.model.check()?;
    if design.is_estimate() {
        gradients::check(&plan.model)?;
    }
    let (description, weights_bytes) = locate::describe(&plan.model.name, session.reporter())?;
    let mut targets = targets::targets(design, description.info())?.targets;
    if design.together.is_some() {
        // A matched set is in the same layers as the user's, and so costs as much.
        targets.extend(vec![targets[0].clone(); design.matched_sets]);
    }
    let (sizes, tokens_are) = sizes(session, plan, &description)?;
    let (size, overview) = (Size::total(&sizes), Overview::of_description(&description, weights_bytes)?);
    let (costs, shards) = (Costs::new(&description, size)?, plan.shard.map_or(1, |shard| shard.count));
    let counting = f64::from(design.together.is_some() && design.matched_sets > 0);
    let checks = design.audit.saturating_add(design.confirm).min(targets.len());
    let passes = counting + (costs.of_main(design, &targets) + costs.of_checks(&targets, checks)) / shards as f64;
    let space = Space { plan, overview: &overview, sizes: &sizes, targets: &targets };
    let (mut memory_bytes, mut disk_bytes) = (0, space.results(checks) / shards);
    if !design.is_estimate() || checks > 0 {
        (memory_bytes, disk_bytes) = (space.exact_memory(), disk_bytes + space.untouched_logits());
    }
    if design.is_estimate() {
        memory_bytes = memory_bytes.max(space.backward_memory());
    }
    Ok(Forecast {
        method: design.method,
        cells: targets.len(),
        items: sizes.len(),
        tokens: size.fed,
        tokens_are,
        passes,
        flops: passes * size.fed as f64 * 2.0 * overview.active_parameters as f64,
        memory_bytes: BASE_BYTES + memory_bytes,
        weights_bytes,
        disk_bytes,
        gradient_passes: costs.alternative(design, &targets),
    })
}

/// Returns each item's size, and how it is known.
fn sizes(session: &Session, plan: &SweepPlan, description: &Description) -> Result<(Vec<Size>, &'static str)> {
    if let [Source { contents: InputSource::Example(_), .. }] = plan.input.sources[..] {
        return Ok((vec![Size { fed: ASSUMED_LENGTH, scored: ASSUMED_LENGTH }; ASSUMED_ITEMS], "assumed"));
    }
    let input = OpenInput::open(&plan.input, &Guard::default())?;
    let (tokenizer, how) = match description.text.tokenizer()? {
        Some(tokenizer) => (tokenizer, "counted"),
        None => (Tokenizer::stand_in()?, "estimated"),
    };
    let encoder = Encoder::new(&plan.model, description.info(), &description.text, Some(&tokenizer));
    let encoder = if how == "estimated" { encoder.with_some_template()? } else { encoder };
    let mut corpus = input.read(&encoder, Purpose::Score, &mut [])?;
    corpus.groups_by(&plan.by)?;
    corpus.report_notes(session.reporter());
    // The stand-in gives only token 0, so a corpus without that token came as ids.
    let how = if corpus.tokens()?.contains(&0) { how } else { "counted" };
    Ok((Size::of_each(&mut corpus)?, how))
}

/// Estimates of the bytes that a sweep takes.
struct Space<'a> {
    plan: &'a SweepPlan,
    overview: &'a Overview,
    sizes: &'a [Size],
    targets: &'a [Target],
}

impl Space<'_> {
    /// The most rows in a group of whole items that is meant to have `limit`.
    fn rows(&self, limit: usize) -> usize {
        let longest = self.sizes.iter().map(|size| size.fed).max().unwrap_or(0);
        longest.max(limit.min(Size::total(self.sizes).fed))
    }

    /// One row's input and routing in every layer.
    fn saved_row(&self) -> usize {
        let Overview { layers, hidden_size, experts, .. } = *self.overview;
        layers * (hidden_size + 2 * experts) * size_of::<f32>()
    }

    /// One row's activations within a layer.
    fn layer_row(&self) -> usize {
        let Overview { hidden_size, top_k, expert_size, shared_expert_size, .. } = *self.overview;
        let inner = top_k * expert_size.unwrap_or(0) + shared_expert_size.unwrap_or(0);
        // A recurrent mixer holds its projections, its inputs and its output: about four times its values.
        let inner =
            self.overview.recurrence.as_ref().map_or(inner, |layers| inner.max(4 * layers.heads * layers.value_size));
        ((STATES_IN_LAYER + top_k) * hidden_size + 2 * inner) * size_of::<f32>()
    }

    fn logits(&self, rows: usize) -> usize {
        rows * self.overview.vocab_size * size_of::<f32>()
    }

    fn exact_memory(&self) -> usize {
        let (batch, cache) = (self.plan.model.batch_tokens, self.overview.cache_bytes_per_token);
        let recurrence = self.overview.recurrence.as_ref();
        let (history, states) =
            recurrence.map_or((0, 0), |layers| (layers.history_bytes_per_token, layers.state_bytes));
        let rows = self.rows(batch / GROUPS_IN_BATCH);
        // Each item of the baseline has its states, and so has a fork that spans batches.
        let items = (rows * self.sizes.len()).div_ceil(Size::total(self.sizes).fed.max(1));
        let baseline = rows * (self.saved_row() + cache + history) + (items + 1) * states;
        baseline + batch * (self.layer_row() + cache) + self.logits(HEAD_ROWS)
    }

    fn backward_memory(&self) -> usize {
        let losses = 1 + self.plan.design.draws;
        let gradients = losses * self.overview.hidden_size * size_of::<f32>();
        let row = self.saved_row() + gradients + self.layer_row() * (2 + losses.min(LOSSES_AT_ONCE)) / 2;
        self.rows(gradients::group_tokens(&self.plan.model)) * row + self.logits(3 * HEAD_ROWS)
    }

    fn untouched_logits(&self) -> usize {
        self.logits(self.rows(self.plan.model.batch_tokens / GROUPS_IN_BATCH))
    }

    /// The ledgers, the table `cell_items` and the copies of the corpus.
    fn results(&self, checks: usize) -> usize {
        const BYTES_FOR_A_TOKEN: usize = 12;
        let table_row = match self.plan.format {
            Format::Parquet => 32,
            Format::Csv => 110,
            Format::Jsonl => 250,
        };
        let effect = if self.plan.design.proxies_only { 0 } else { record_bytes(8) + table_row };
        let for_an_item = self.targets.len() * (record_bytes(4) + effect) + checks * effect;
        self.sizes.len() * for_an_item + Size::total(self.sizes).fed * BYTES_FOR_A_TOKEN
    }
}
