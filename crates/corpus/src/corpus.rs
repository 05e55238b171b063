//! Checked and tokenised items. They wait in a temporary file, so that memory does not grow with them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kengine_base::Reporter;
use kengine_host::{Pass, PassKind, Probe};
use kengine_store::plan::Input;
use kengine_store::{Correction, Sequence, Spool, label_text};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::Original;
use crate::labels::LabelColumns;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub index: u32,
    /// Where the item stood in the input, such as its file and line, for error messages.
    pub place: Option<String>,
    pub id: Json,
    pub labels: Map<String, Json>,
    /// The probe options that this item sets, keyed by `PROBE.KEY`.
    pub options: Map<String, Json>,
    /// The item's token sequences: one for each choice of a multiple-choice question, and otherwise just one.
    pub sequences: Vec<Sequence>,
    /// The index of the right choice, if the item is a multiple-choice question.
    pub answer: Option<usize>,
    /// For activation patching, pairs of a position in the prompt and one in the donor. The item then has two
    /// sequences: the prompt followed by the target, and the donor followed by the contrast.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alignment: Vec<[usize; 2]>,
}

impl Item {
    pub fn id_text(&self) -> String {
        label_text(&self.id)
    }

    /// Counts the next-token predictions in the item, which is every token but the last of each sequence.
    pub fn predictions(&self) -> u64 {
        self.sequences.iter().map(|sequence| sequence.tokens.len() as u64 - 1).sum()
    }

    /// The item's only sequence, or the sequence of its right choice.
    pub fn true_sequence(&self) -> &Sequence {
        &self.sequences[self.answer.unwrap_or(0)]
    }

    /// Makes the pass over [`Self::true_sequence`] for a job that runs only its own probes.
    pub fn into_true_pass(mut self) -> Pass {
        self.sequences.swap_remove(self.answer.unwrap_or(0)).into_pass(self.index, Vec::new())
    }

    /// Builds what probes are told about a pass over one of the item's sequences.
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

pub struct Corpus {
    spool: Spool<Item>,
    count: u32,
    predictions: u64,
    pub labels: LabelColumns,
    pub original: Original,
    /// The input as it was read, with the defaults that depend on the model filled in.
    pub input: Option<Input>,
    /// The corrections that bore on these items.
    pub corrections: BTreeSet<Correction>,
    pub(crate) notes: Vec<String>,
}

impl Corpus {
    pub fn new() -> Result<Self> {
        let original = Original::new()?;
        Ok(Self {
            spool: Spool::new()?,
            count: 0,
            predictions: 0,
            labels: LabelColumns::default(),
            original,
            input: None,
            corrections: BTreeSet::new(),
            notes: Vec::new(),
        })
    }

    /// Tells the user what was noticed in the input. A job does so once it has passed its checks, so that an error
    /// stands alone.
    pub fn report_notes(&self, reporter: &dyn Reporter) {
        self.notes.iter().for_each(|note| reporter.note(note));
    }

    /// The notes that are warnings, which the run's record keeps for those who do not see the terminal.
    pub fn warnings(&self) -> Vec<String> {
        self.notes.iter().filter_map(|note| note.strip_prefix("warning: ")).map(str::to_owned).collect()
    }

    pub fn len(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The number of next-token predictions in all items.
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

    /// The distinct token ids that occur in the corpus.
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
