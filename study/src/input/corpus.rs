//! Checked and tokenised items. They wait in a temporary file, so that memory does not grow with them.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};

use anyhow::{Context, Result};
use kengine_host::{Pass, PassKind, Probe};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::labels::{LabelColumns, label_text};

const SPOOL_FAILED: &str = "cannot keep the items in a temporary file (TMPDIR says where)";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sequence {
    pub tokens: Vec<u32>,
    /// The tokens from here on are scored or generated.
    pub prompt_length: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Item {
    pub index: u32,
    /// Where it stood in the input.
    #[serde(default)]
    pub line: u64,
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
    /// What errors call the input, if it has lines.
    name: Option<String>,
    spool: File,
    count: u32,
    pub labels: LabelColumns,
}

impl Corpus {
    pub fn new(name: Option<String>) -> Result<Self> {
        Ok(Self { name, spool: tempfile::tempfile().context(SPOOL_FAILED)?, count: 0, labels: LabelColumns::default() })
    }

    pub fn len(&self) -> u32 {
        self.count
    }

    pub fn push(&mut self, item: &Item) -> Result<()> {
        self.labels.add(&item.labels)?;
        self.count = self.count.checked_add(1).context("there are too many items")?;
        self.spool.write_all((serde_json::to_string(item)? + "\n").as_bytes()).context(SPOOL_FAILED)
    }

    /// All items from the first. The borrow keeps two readers from sharing the file's position.
    pub fn items(&mut self) -> Result<impl Iterator<Item = Result<Item>>> {
        self.spool.rewind().context(SPOOL_FAILED)?;
        Ok(BufReader::new(&self.spool).lines().map(|line| Ok(serde_json::from_str(&line.context(SPOOL_FAILED)?)?)))
    }

    /// Calls `check` with each item, and names the line of one that fails.
    pub fn check_each(&mut self, mut check: impl FnMut(&Item) -> Result<()>) -> Result<()> {
        let name = self.name.clone();
        self.items()?.try_for_each(|item| {
            let item = item?;
            check(&item).map_err(|error| match &name {
                Some(name) => error.context(format!("{name}, line {}", item.line)),
                None => error,
            })
        })
    }
}
