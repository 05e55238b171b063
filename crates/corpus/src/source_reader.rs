//! Turns one source's records into items: it maps their columns, cuts running text, and chooses among them.

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{CHAT, INPUT_FORMAT, WINDOW};
use serde_json::{Map, Value as Json};

use crate::collector::{Collector, Entry};
use crate::fields::IS_CHAT;
use crate::formats::{Body, Demand, Pieces, Record};
use crate::mapping::Mapping;
use crate::sample::Sample;
use crate::windows::Windows;
use crate::{Purpose, chat, names, tokenise};

/// The label that says which source an item is from.
pub(crate) const SOURCE: &str = "source";

/// An entry that waits in a sample. Its fields are JSON text, which takes far less memory.
struct Waiting {
    place: String,
    position: u64,
    fields: Result<String>,
}

pub(crate) struct SourceReader<'a, 'c> {
    collector: &'c mut Collector<'a>,
    label: Option<&'a String>,
    window: usize,
    mapping: Mapping<'a>,
    /// The part of `mapping` that fits the first item.
    pub fitted: Option<Mapping<'a>>,
    sample: Option<Sample<Waiting>>,
    /// The number of items in the corpus before this source.
    earlier: usize,
    /// The number of items that have been read, of this source and those before it.
    pub position: u64,
    pub has_windows: bool,
}

impl<'a, 'c> SourceReader<'a, 'c> {
    pub fn new(collector: &'c mut Collector<'a>, label: Option<&'a String>, window: usize, position: u64) -> Self {
        let (reading, earlier) = (&collector.input.reading, collector.count());
        let sample = reading.limit.zip(reading.shuffle_seed).map(|(size, seed)| Sample::new(size, seed));
        let mapping = Mapping::new(reading, label, collector.purpose);
        Self { collector, label, window, mapping, fitted: None, sample, earlier, position, has_windows: false }
    }

    pub fn take(&mut self, Record { place, labels, body }: Record) -> Result<Demand> {
        let (fields, is_padded) = match body {
            Body::Document(pieces) => return self.cut(pieces, &place, &labels),
            Body::Line(text) => (Ok(Map::from_iter([("text".into(), text.into())])), false),
            Body::Fields { fields, is_padded } => (self.mapped(fields).with_context(|| place.clone())?, is_padded),
        };
        let settle = |mut fields: Map<String, Json>| {
            if is_padded {
                chat::drop_padding(&mut fields);
            }
            fields.into_iter().chain(labels).collect()
        };
        self.offer(place, fields.map(settle))
    }

    /// The outer error is the whole source's, and the inner one only this item's.
    fn mapped(&mut self, fields: Result<Map<String, Json>>) -> Result<Result<Map<String, Json>>> {
        if let (None, Ok(first)) = (&self.fitted, &fields) {
            self.fitted = Some(self.mapping.fitted(first)?);
        }
        Ok(fields.and_then(|fields| self.fitted.as_ref().unwrap_or(&self.mapping).apply(fields)))
    }

    fn cut(&mut self, pieces: Pieces, place: &str, labels: &Map<String, Json>) -> Result<Demand> {
        let Collector { input, encoder, purpose, .. } = *self.collector;
        let in_place = || place.to_owned();
        let frame = tokenise::frame(encoder, &input.prompting, &mut self.collector.remarks).with_context(in_place)?;
        let mut windows = Windows::new(pieces, self.window, input.reading.llama_perplexity, frame, encoder, purpose)
            .with_context(in_place)?;
        self.has_windows = true;
        while let Some(fields) = windows.next().with_context(in_place)? {
            ensure!(
                fields.contains_key("text") || !input.prompting.chat || self.label.is_some(),
                "{place}: {CHAT} needs a text that fits one window: raise {WINDOW}, or give {INPUT_FORMAT} lines"
            );
            let fields = fields.into_iter().chain(labels.clone()).collect();
            if self.offer(in_place(), Ok(fields))? == Demand::Enough {
                return Ok(Demand::Enough);
            }
        }
        Ok(Demand::More)
    }

    fn offer(&mut self, place: String, fields: Result<Map<String, Json>>) -> Result<Demand> {
        let (position, fields) = (self.position, fields.and_then(|fields| self.among_others(fields)));
        self.position += 1;
        if let Some(sample) = &mut self.sample {
            sample.offer(Waiting { place, position, fields: fields.map(|fields| Json::Object(fields).to_string()) });
            return Ok(Demand::More);
        }
        self.collector.add(Entry { place, position, fields })?;
        let is_full = Some(self.collector.count() - self.earlier) == self.collector.input.reading.limit;
        Ok(if is_full { Demand::Enough } else { Demand::More })
    }

    /// Labels an item with its source, if there are several. Prose may then stand beside chats, and stays plain.
    fn among_others(&mut self, fields: Map<String, Json>) -> Result<Map<String, Json>> {
        let Some(label) = self.label else { return Ok(fields) };
        let mut fields =
            names::renamed(fields, |name| if name == SOURCE { format!("label_{name}") } else { name.into() })?;
        fields.insert(SOURCE.into(), label.clone().into());
        let is_prose = fields.contains_key("input_ids")
            || (fields.contains_key("text") && self.collector.purpose == Purpose::Score);
        if self.collector.input.prompting.chat && is_prose {
            self.collector.remarks.note(format!("{label} is plain text, which {CHAT} leaves as it is"));
            fields.insert(IS_CHAT.into(), false.into());
        }
        Ok(fields)
    }

    /// Adds the sample, if there is one, and returns the number of the source's items in the corpus.
    pub fn finish(&mut self, name: &str) -> Result<usize> {
        for Waiting { place, position, fields } in self.sample.take().into_iter().flat_map(Sample::into_values) {
            self.collector.add(Entry {
                place,
                position,
                fields: fields.and_then(|text| Ok(serde_json::from_str(&text)?)),
            })?;
        }
        self.collector.check_grown(self.earlier, name).map(|()| self.collector.count() - self.earlier)
    }
}
