//! Generates with continuous batching: each step decodes the items that are under way and prefills the next ones.

mod progress;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use kengine_base::Reporter;
use kengine_corpus::{Corpus, Item};
use kengine_engine::{BatchRow, Cache, Context, Loss, Row, Sampler, Sampling};
use kengine_host::{MAX_OPEN_PASSES, Pass, PassKind, Probe, ProbeSet};
use kengine_store::Sequence;
use kengine_store::names::GENERATIONS_FILE;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value as Json;

use crate::LoadedModel;
use progress::Progress;

/// One item on its way through the model.
pub(crate) struct Draft {
    pub item: Item,
    /// The item's pass, whose tokens grow as they are sampled.
    pub pass: Pass,
    /// Why the draft has stopped before its limit, as `generations.jsonl` spells it.
    pub ending: Option<&'static str>,
    /// The length at which the draft stops.
    limit: usize,
    fed: usize,
    sampler: Sampler,
}

/// A line of `generations.jsonl`.
#[derive(Serialize)]
pub(crate) struct GenerationLine<'a> {
    id: &'a Json,
    input_ids: &'a [u32],
    generated_ids: &'a [u32],
    text: Option<&'a str>,
    item: u32,
    stop: &'static str,
    /// The token ids that a recording walked, if they are another run's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub followed_ids: Option<&'a [u32]>,
}

impl GenerationLine<'_> {
    pub fn write(&self, file: &mut impl Write) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        file.write_all(line.as_bytes()).with_context(|| format!("cannot write {GENERATIONS_FILE}"))
    }
}

impl Draft {
    /// Returns the token ids of the prompt, and those generated so far.
    pub fn tokens(&self) -> (&[u32], &[u32]) {
        self.pass.tokens.split_at(self.pass.prompt_length)
    }

    pub fn line<'a>(&'a self, text: Option<&'a str>) -> GenerationLine<'a> {
        let (input_ids, generated_ids) = self.tokens();
        let stop = self.ending.unwrap_or("max_tokens");
        GenerationLine {
            id: &self.item.id,
            input_ids,
            generated_ids,
            text,
            item: self.item.index,
            stop,
            followed_ids: None,
        }
    }

    fn unfed(&self) -> usize {
        self.pass.tokens.len() - self.fed
    }

    fn is_done(&self) -> bool {
        self.fed >= self.pass.prompt_length && (self.ending.is_some() || self.pass.tokens.len() == self.limit)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    Grew(&'a Draft),
    /// Finished drafts come in input order.
    Finished(&'a Draft),
}

/// The speed of prefill and decode. A step that holds any token of a prompt counts as prefill, and the times include
/// the probes.
#[derive(Debug, Default, Serialize)]
pub struct Speed {
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub prefill_seconds: f64,
    pub decode_seconds: f64,
    pub prefill_tokens_per_second: Option<f64>,
    pub decode_tokens_per_second: Option<f64>,
    #[serde(skip)]
    prefill_rows: usize,
    #[serde(skip)]
    decode_rows: usize,
}

impl Speed {
    fn add_step(&mut self, is_prefill: bool, rows: usize, seconds: f64) {
        let (total_rows, total_seconds, rate) = if is_prefill {
            (&mut self.prefill_rows, &mut self.prefill_seconds, &mut self.prefill_tokens_per_second)
        } else {
            (&mut self.decode_rows, &mut self.decode_seconds, &mut self.decode_tokens_per_second)
        };
        *total_rows += rows;
        *total_seconds += seconds;
        *rate = Some(*total_rows as f64 / *total_seconds);
    }
}

/// Fails if a probe waits for gradients, which a job that generates text would never give it.
pub(crate) fn refuse_gradients(losses: &[Loss]) -> Result<()> {
    ensure!(losses.is_empty(), "a probe subscribes to gradients, which need text to score: use it with `score`");
    Ok(())
}

/// Whether the last token of `answer` completes one of `texts`.
fn has_reached(texts: &[String], answer: &[u32], model: &LoadedModel) -> Result<bool> {
    let Some((longest, tokenizer)) = texts.iter().map(String::len).max().zip(model.tokenizer()) else {
        return Ok(false);
    };
    // A token has a byte at least. One more is decoded, since some decoders drop the first one's space.
    let tail = tokenizer.spell(&answer[answer.len().saturating_sub(longest + 1)..])?;
    Ok(texts.iter().any(|text| tail.contains(text)))
}

pub(crate) struct Generator<'a> {
    pub model: &'a LoadedModel,
    pub probes: &'a [Probe],
    pub hooks: &'a mut ProbeSet,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    /// An item stops once its answer holds one of these texts.
    pub stop: &'a [String],
    /// This number is added to an item's index to number its pass.
    pub first_pass: u32,
    pub reporter: &'a dyn Reporter,
}

/// A draft that the model is still working on.
struct Active {
    draft: Draft,
    cache: Cache,
}

impl Generator<'_> {
    pub fn run(mut self, corpus: &mut Corpus, mut on_event: impl FnMut(Event) -> Result<()>) -> Result<Speed> {
        refuse_gradients(&self.hooks.losses())?;
        let mut progress = Progress::default();
        for item in corpus.items()? {
            let item = item?;
            progress.expect(item.sequences[0].prompt_length, self.limit(&item));
        }
        progress.begin(self.reporter);

        let (mut items, mut speed) = (corpus.items()?, Speed::default());
        let (mut waiting, mut active) = (items.next().transpose()?, Vec::new());
        let (mut ahead_of_turn, mut turn) = (BTreeMap::new(), 0);
        while waiting.is_some() || !active.is_empty() {
            while let Some(item) = waiting.take_if(|item| self.has_room_for(item, &active)) {
                speed.prompt_tokens += item.sequences[0].prompt_length;
                active.push(self.admit(item)?);
                waiting = items.next().transpose()?;
            }
            let start = Instant::now();
            let Step { rows, prompt_rows, grown } = self.step(&mut active)?;
            speed.add_step(prompt_rows > 0, rows, start.elapsed().as_secs_f64());
            speed.generated_tokens += grown.len();
            progress.add_step(rows, prompt_rows, grown.len(), start.elapsed());
            for index in grown {
                on_event(Event::Grew(&active[index].draft))?;
            }
            for Active { draft, .. } in active.extract_if(.., |active| active.draft.is_done()) {
                self.hooks.end_pass(&draft.pass)?;
                progress.end_item(draft.limit - draft.pass.tokens.len());
                ahead_of_turn.insert(draft.item.index, draft);
            }
            while let Some(draft) = ahead_of_turn.remove(&turn) {
                on_event(Event::Finished(&draft))?;
                turn += 1;
            }
            progress.report(self.reporter);
        }
        self.reporter.task_ends();
        Ok(speed)
    }

    /// Returns the length at which an item stops. If the item has tokens after its prompt, the model generates as many
    /// tokens as the item has there.
    fn limit(&self, item: &Item) -> usize {
        let Sequence { tokens, prompt_length } = &item.sequences[0];
        if tokens.len() > *prompt_length {
            return tokens.len();
        }
        let wanted = prompt_length.saturating_add(self.max_tokens);
        wanted.min(self.model.info().context_length)
    }

    fn has_room_for(&self, item: &Item, active: &[Active]) -> bool {
        let drafts = || active.iter().map(|active| &active.draft);
        let limits = drafts().map(|draft| draft.limit).chain([self.limit(item)]);
        let cache_bytes: usize = limits.map(|limit| self.model.engine().cache_bytes(limit)).sum();
        let rows: usize = drafts().map(Draft::unfed).sum();
        active.is_empty()
            || (active.len() < MAX_OPEN_PASSES
                && rows < self.model.plan.batch_tokens
                && cache_bytes <= self.model.cache_budget())
    }

    fn admit(&mut self, item: Item) -> Result<Active> {
        let mut pass = item.pass(self.first_pass + item.index, 0, PassKind::Free, self.probes)?;
        pass.tokens.truncate(pass.prompt_length);
        self.hooks.begin_pass(&pass)?;
        let (limit, sampler) = (self.limit(&item), self.sampling.sampler(item.index.into()));
        let draft = Draft { item, pass, ending: None, limit, fed: 0, sampler };
        Ok(Active { draft, cache: self.model.engine().open_cache() })
    }

    /// Runs one batch, in which the oldest drafts come first.
    fn step(&mut self, active: &mut [Active]) -> Result<Step> {
        let (mut rows, mut owners, mut prompt_rows) = (Vec::new(), Vec::new(), 0);
        for (index, Active { draft: Draft { pass, limit, fed, .. }, cache }) in active.iter_mut().enumerate() {
            let end = pass.tokens.len().min(*fed + self.model.plan.batch_tokens - rows.len());
            for position in std::mem::replace(fed, end)..end {
                let row =
                    Row { pass: pass.index, item: pass.item, position: position as u32, token: pass.tokens[position] };
                let wants_logits = position + 1 == pass.tokens.len() && pass.tokens.len() < *limit;
                rows.push(BatchRow { row, context: Context::Extend(cache.id()), wants_logits });
                owners.push(index);
                prompt_rows += usize::from(position < pass.prompt_length);
            }
        }

        let (model, ignore_eos, stop, mut grown) = (self.model, self.ignore_eos, self.stop, Vec::new());
        let ending = |answer: &[u32]| {
            if !ignore_eos && answer.last().is_some_and(|last| model.checkpoint().end_tokens().contains(last)) {
                return Ok(Some("end_token"));
            }
            anyhow::Ok(has_reached(stop, answer, model)?.then_some("stop_text"))
        };
        self.model.engine().forward(self.model.batch(rows), self.hooks, &mut |indices, logits| {
            let growing: Vec<usize> = indices.iter().map(|&index| owners[index]).collect();
            let own = active.iter_mut().enumerate().filter(|(index, _)| growing.binary_search(index).is_ok());
            let mut drafts: Vec<_> = own.map(|(_, Active { draft, .. })| draft).collect();
            let tokens = if drafts.iter().all(|draft| draft.sampler.is_greedy()) {
                logits.argmaxes()?
            } else {
                let logits = logits.to_host()?;
                drafts
                    .par_iter_mut()
                    .enumerate()
                    .map(|(row, draft)| draft.sampler.next_token(logits.row(row)))
                    .collect()
            };
            for (draft, token) in drafts.into_iter().zip(tokens) {
                draft.pass.tokens.push(token);
                draft.ending = ending(draft.tokens().1)?;
            }
            grown.extend(growing);
            Ok(())
        })?;
        Ok(Step { rows: owners.len(), prompt_rows, grown })
    }
}

/// What one batch did.
struct Step {
    rows: usize,
    prompt_rows: usize,
    /// The indices of the drafts that gained a token.
    grown: Vec<usize>,
}
