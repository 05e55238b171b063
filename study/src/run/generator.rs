//! Keeps many items in flight: each step decodes those under way and prefills the next ones.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use kengine_engine::{Batch, CacheId, Context, Row, Sampler, Seat};
use kengine_host::{Pass, PassKind, Probe, ProbeSet};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{DEFAULT_MAX_TOKENS, Plan};
use crate::input::{Item, Sequence};
use crate::passes::MAX_IN_FLIGHT;
use crate::subject::Subject;

pub(crate) struct Draft {
    pub item: Item,
    /// Its tokens grow as they are chosen.
    pub pass: Pass,
    pub met_end: bool,
    /// The length at which it stops.
    limit: usize,
    fed: usize,
    cache: CacheId,
    sampler: Sampler,
}

impl Draft {
    /// The prompt, and what has been generated.
    pub fn tokens(&self) -> (&[u32], &[u32]) {
        self.pass.tokens.split_at(self.pass.prompt_length)
    }

    /// Its line of `generations.jsonl`.
    pub fn line(&self, text: Option<&str>) -> Json {
        let (prompt, generated) = self.tokens();
        json!({
            "id": self.item.id,
            "input_ids": prompt,
            "generated_ids": generated,
            "text": text,
            "item": self.item.index,
            "stop": if self.met_end { "end_token" } else { "max_tokens" },
        })
    }

    fn unfed(&self) -> usize {
        self.pass.tokens.len() - self.fed
    }

    fn is_done(&self) -> bool {
        self.fed >= self.pass.prompt_length && (self.met_end || self.pass.tokens.len() == self.limit)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    Grew(&'a Draft),
    /// These come in input order.
    Finished(&'a Draft),
}

/// A step that holds any token of a prompt counts as prefill. Probes are included.
#[derive(Debug, Default, Serialize)]
pub struct Speed {
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub prefill_seconds: f64,
    pub decode_seconds: f64,
    pub prefill_tokens_per_second: Option<f64>,
    pub decode_tokens_per_second: Option<f64>,
    #[serde(skip)]
    rows: [usize; 2],
}

impl Speed {
    fn add_step(&mut self, is_prefill: bool, rows: usize, seconds: f64) {
        let (total_rows, total_seconds, rate) = if is_prefill {
            (&mut self.rows[0], &mut self.prefill_seconds, &mut self.prefill_tokens_per_second)
        } else {
            (&mut self.rows[1], &mut self.decode_seconds, &mut self.decode_tokens_per_second)
        };
        *total_rows += rows;
        *total_seconds += seconds;
        *rate = Some(*total_rows as f64 / *total_seconds);
    }
}

pub(crate) struct Generator<'a> {
    subject: &'a mut Subject,
    plan: &'a Plan,
    probes: &'a [Probe],
    hooks: &'a mut ProbeSet,
    /// Is added to an item's index to number its pass.
    pub first_pass: u32,
    /// Oldest first.
    drafts: Vec<Draft>,
    speed: Speed,
}

impl<'a> Generator<'a> {
    pub fn new(subject: &'a mut Subject, plan: &'a Plan, probes: &'a [Probe], hooks: &'a mut ProbeSet) -> Self {
        Self { subject, plan, probes, hooks, first_pass: 0, drafts: Vec::new(), speed: Speed::default() }
    }

    pub fn run(
        mut self,
        mut items: impl Iterator<Item = Result<Item>>,
        mut on_event: impl FnMut(Event) -> Result<()>,
    ) -> Result<Speed> {
        let mut waiting = items.next().transpose()?;
        let (mut ahead_of_turn, mut turn) = (BTreeMap::new(), 0);
        while waiting.is_some() || !self.drafts.is_empty() {
            while let Some(item) = waiting.take_if(|item| self.has_room_for(item)) {
                self.admit(item)?;
                waiting = items.next().transpose()?;
            }
            for index in self.step()? {
                on_event(Event::Grew(&self.drafts[index]))?;
            }
            for draft in self.drafts.extract_if(.., |draft| draft.is_done()) {
                self.subject.model.close_cache(draft.cache);
                self.hooks.end_pass(&draft.pass)?;
                ahead_of_turn.insert(draft.item.index, draft);
            }
            while let Some(draft) = ahead_of_turn.remove(&turn) {
                on_event(Event::Finished(&draft))?;
                turn += 1;
            }
        }
        Ok(self.speed)
    }

    /// An item that has tokens after its prompt gets as many of the model's own.
    fn limit(&self, item: &Item) -> usize {
        let Sequence { tokens, prompt_length } = &item.sequences[0];
        if tokens.len() > *prompt_length {
            return tokens.len();
        }
        let wanted = prompt_length + self.plan.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        wanted.min(self.subject.info().context_length)
    }

    fn has_room_for(&self, item: &Item) -> bool {
        let limits = self.drafts.iter().map(|draft| draft.limit).chain([self.limit(item)]);
        let cache_bytes: usize = limits.map(|limit| self.subject.model.cache_bytes(limit)).sum();
        let rows: usize = self.drafts.iter().map(Draft::unfed).sum();
        self.drafts.is_empty()
            || (self.drafts.len() < MAX_IN_FLIGHT
                && rows < self.subject.settings.batch_tokens
                && cache_bytes <= self.subject.cache_budget())
    }

    fn admit(&mut self, item: Item) -> Result<()> {
        let mut pass = item.pass(self.first_pass + item.index, 0, PassKind::Free, self.probes)?;
        pass.tokens.truncate(pass.prompt_length);
        self.hooks.begin_pass(&pass)?;
        self.speed.prompt_tokens += pass.prompt_length;
        let (limit, sampler) = (self.limit(&item), self.plan.sampling.sampler(item.index.into()));
        self.drafts.push(Draft {
            item,
            pass,
            met_end: false,
            limit,
            fed: 0,
            cache: self.subject.model.open_cache(),
            sampler,
        });
        Ok(())
    }

    /// Runs one batch, and returns the drafts that gained a token.
    fn step(&mut self) -> Result<Vec<usize>> {
        let (mut seats, mut owners, mut is_prefill) = (Vec::new(), Vec::new(), false);
        for (index, draft) in self.drafts.iter_mut().enumerate() {
            let Draft { pass, limit, cache, fed, .. } = draft;
            let end = pass.tokens.len().min(*fed + self.subject.settings.batch_tokens - seats.len());
            for position in std::mem::replace(fed, end)..end {
                let row =
                    Row { pass: pass.index, item: pass.item, position: position as u32, token: pass.tokens[position] };
                let wants_logits = position + 1 == pass.tokens.len() && pass.tokens.len() < *limit;
                seats.push(Seat { row, context: Context::Extend(*cache), wants_logits });
                owners.push(index);
                is_prefill |= position < pass.prompt_length;
            }
        }

        let Subject { model, end_tokens, .. } = &mut *self.subject;
        let (drafts, ignore_eos, mut grown) = (&mut self.drafts, self.plan.ignore_eos, Vec::new());
        let start = Instant::now();
        model.forward(Batch::new(seats), self.hooks, &mut |indices, logits| {
            let growing: Vec<usize> = indices.iter().map(|&index| owners[index]).collect();
            let own = drafts.iter_mut().enumerate().filter(|(index, _)| growing.binary_search(index).is_ok());
            own.zip(logits.rows()).collect::<Vec<_>>().into_par_iter().for_each(|((_, draft), logits)| {
                let token = draft.sampler.next_token(logits);
                draft.pass.tokens.push(token);
                draft.met_end = !ignore_eos && end_tokens.contains(&token);
            });
            grown.extend(growing);
            Ok(())
        })?;
        self.speed.add_step(is_prefill, owners.len(), start.elapsed().as_secs_f64());
        self.speed.generated_tokens += grown.len();
        Ok(grown)
    }
}
