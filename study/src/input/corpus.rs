//! Checked and tokenised items. They wait in a temporary file, so that memory does not grow with them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kengine_host::{Pass, PassKind, PassOption, Probe};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::Original;
use super::labels::{LabelColumns, label_text};
use crate::spool::Spool;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sequence {
    #[serde(rename = "input_ids")]
    pub tokens: Vec<u32>,
    /// The tokens from here on are scored or generated.
    #[serde(rename = "kengine.prompt_length")]
    pub prompt_length: usize,
}

impl Sequence {
    /// A teacher-forced pass for a job's own probes, which need no id or labels.
    pub fn into_pass(self, index: u32, options: Vec<PassOption>) -> Pass {
        let Self { tokens, prompt_length } = self;
        let (item_id, kind) = (index.to_string(), PassKind::Forced);
        Pass { index, item: index, item_id, kind, prompt_length, tokens, labels: Vec::new(), options }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Item {
    pub index: u32,
    /// Where it stood in the input.
    pub place: Option<String>,
    pub id: Json,
    pub labels: Map<String, Json>,
    /// By `PROBE.KEY`.
    pub options: Map<String, Json>,
    /// One, or one for each choice.
    pub sequences: Vec<Sequence>,
    /// The right choice.
    pub answer: Option<usize>,
}

impl Item {
    pub fn id_text(&self) -> String {
        label_text(&self.id)
    }

    /// The tokens that have another after them.
    pub fn predictions(&self) -> u64 {
        self.sequences.iter().map(|sequence| sequence.tokens.len() as u64 - 1).sum()
    }

    /// Its only one, or that of the right choice.
    pub fn true_sequence(&self) -> &Sequence {
        &self.sequences[self.answer.unwrap_or(0)]
    }

    /// What probes are told about a pass over one of its sequences.
    pub fn pass(&self, index: u32, sequence: usize, kind: PassKind, probes: &[Probe]) -> Result<Pass> {
        let option = |(name, value): (&String, &Json)| {
            let (owner, key) = name.split_once('.')?;
            Some(probes.iter().find(|probe| probe.name() == owner)?.pass_option(key, value))
        };
        let Sequence { tokens, prompt_length } = self.sequences[sequence].clone();
        Ok(Pass {
            index,
            item: self.index,
            item_id: self.id_text(),
            kind,
            prompt_length,
            tokens,
            labels: self.labels.iter().map(|(name, value)| (name.clone(), label_text(value))).collect(),
            options: self.options.iter().filter_map(option).collect::<Result<_>>()?,
        })
    }
}

pub(crate) struct Corpus {
    spool: Spool<Item>,
    count: u32,
    predictions: u64,
    pub labels: LabelColumns,
    pub original: Original,
}

impl Corpus {
    pub fn new() -> Result<Self> {
        let original = Original::new()?;
        Ok(Self { spool: Spool::new()?, count: 0, predictions: 0, labels: LabelColumns::default(), original })
    }

    pub fn len(&self) -> u32 {
        self.count
    }

    /// The tokens of all sequences that have another after them.
    pub fn predictions(&self) -> u64 {
        self.predictions
    }

    pub fn push(&mut self, item: &Item) -> Result<()> {
        self.labels.add(&item.labels)?;
        self.count = self.count.checked_add(1).context("there are too many items")?;
        self.predictions += item.predictions();
        self.spool.push(item)
    }

    pub fn items(&mut self) -> Result<impl Iterator<Item = Result<Item>>> {
        self.spool.read()
    }

    /// Those that occur.
    pub fn tokens(&mut self) -> Result<BTreeSet<u32>> {
        self.items()?.try_fold(BTreeSet::new(), |mut all, item| {
            all.extend(item?.sequences.into_iter().flat_map(|sequence| sequence.tokens));
            Ok(all)
        })
    }

    /// Calls `check` with each item, and names the line of one that fails.
    pub fn check_each(&mut self, mut check: impl FnMut(&Item) -> Result<()>) -> Result<()> {
        self.items()?.try_for_each(|item| {
            let item = item?;
            check(&item).map_err(|error| match item.place {
                Some(place) => error.context(place),
                None => error,
            })
        })
    }
}
