//! Checks and tokenises the chosen items, and puts them in the corpus.

use anyhow::{Result, ensure};
use kengine_base::setting::{JOIN, SKIP_INVALID, TEMPLATE_VAR};
use kengine_base::{counted, shortened};
use kengine_host::Probe;
use kengine_store::Correction;
use kengine_store::plan::Input;
use serde_json::{Map, Value as Json};

use crate::fields::Fields;
use crate::patching::Patching;
use crate::remarks::Remarks;
use crate::tokenise::Tokeniser;
use crate::{Corpus, Encoder, Item, Purpose};

/// An item whose fields have their standard names.
pub(crate) struct Entry {
    /// Where the item stood, for error messages.
    pub place: String,
    /// The number of items that were read before it, chosen or not.
    pub position: u64,
    pub fields: Result<Map<String, Json>>,
}

pub(crate) struct Collector<'a> {
    pub input: &'a Input,
    pub encoder: &'a Encoder<'a>,
    pub purpose: Purpose,
    pub remarks: Remarks,
    probes: &'a mut [Probe],
    corpus: Corpus,
    skipped: usize,
    first_skipped: Option<String>,
}

impl<'a> Collector<'a> {
    pub fn new(input: &'a Input, encoder: &'a Encoder<'a>, purpose: Purpose, probes: &'a mut [Probe]) -> Result<Self> {
        let (remarks, corpus) = (Remarks::default(), Corpus::new()?);
        Ok(Self { input, encoder, purpose, remarks, probes, corpus, skipped: 0, first_skipped: None })
    }

    /// The number of items in the corpus so far.
    pub fn count(&self) -> usize {
        self.corpus.len() as usize
    }

    pub fn add(&mut self, Entry { place, position, fields }: Entry) -> Result<()> {
        match fields.and_then(|fields| self.item(fields, &place, position)) {
            Ok((item, line)) => {
                self.corpus.original.push(&line)?;
                self.corpus.push(&item).map_err(|error| error.context(place))
            }
            Err(error) if self.input.reading.skips_invalid => {
                self.skipped += 1;
                self.first_skipped.get_or_insert(format!("{place}: {error:#}"));
                Ok(())
            }
            Err(error) => Err(error.context(place)),
        }
    }

    /// Returns the item, and the line of JSON from which a rerun gets the same item.
    fn item(&mut self, mut fields: Map<String, Json>, place: &str, position: u64) -> Result<(Item, String)> {
        let (index, prompting) = (self.corpus.len(), &self.input.prompting);
        // An item without an id is known by its position, so that it can be found in the input.
        if position != u64::from(index) {
            fields.entry("id").or_insert(position.into());
        }
        let line = serde_json::to_string(&fields)?;
        let patching = (self.purpose == Purpose::Patch).then(|| Patching::take(&mut fields)).transpose()?;
        let Fields { id, content, is_chat, variables, labels, options } =
            Fields::sort(fields, self.purpose, prompting.chat, self.probes, &mut self.remarks)?;
        let variables = prompting.template_variables.clone().into_iter().chain(variables).collect();
        let tokeniser = Tokeniser { encoder: self.encoder, prompting, is_chat, variables, remarks: &mut self.remarks };
        let ((sequences, answer), alignment) = match patching {
            Some(patching) => {
                patching.tokenise(content, tokeniser).map(|(sides, alignment)| ((sides, None), alignment))?
            }
            None => (tokeniser.tokenise(content, self.purpose)?, Vec::new()),
        };
        let place = (!self.input.is_lone_prompt()).then(|| place.to_owned());
        Ok((Item { index, place, id: id.unwrap_or(index.into()), labels, options, sequences, answer, alignment }, line))
    }

    /// Fails if the source `name` has added nothing to the `earlier` items.
    pub fn check_grown(&self, earlier: usize, name: &str) -> Result<()> {
        let cause = self.first_skipped.as_ref().map_or(String::new(), |first| format!(" that can be used ({first})"));
        ensure!(self.count() > earlier, "{name} holds no items{cause}");
        Ok(())
    }

    /// Returns the corpus, whose notes begin with `notes`.
    pub fn finish(mut self, mut notes: Vec<String>) -> Corpus {
        let (Remarks { notes: own, corrections, glued }, prompting) = (self.remarks, &self.input.prompting);
        notes.extend(own);
        notes.extend(glued.map(|words| {
            let words = shortened(&words, 60);
            format!(
                "warning: a prompt and its ending are glued together, as in \"{words}\". Give {JOIN} \" \" to part \
                 them, or {JOIN} \"\" if that is meant"
            )
        }));
        if prompting.join.as_ref().is_some_and(|join| join.contains("\\n")) {
            notes.push(format!(
                "warning: {JOIN} holds a backslash and an n, and no line break. In a shell, write $'\\n'"
            ));
        }
        if !prompting.template_variables.is_empty() && !corrections.contains(&Correction::ChatRendering) {
            notes.push(format!("warning: {TEMPLATE_VAR} is not used, since no item goes through the chat template"));
        }
        let skipped = counted(self.skipped, "item");
        notes.extend(
            self.first_skipped.map(|first| format!("warning: {SKIP_INVALID} left out {skipped}. The first is {first}")),
        );
        (self.corpus.corrections, self.corpus.notes) = (corrections, notes);
        self.corpus
    }
}
