//! Tells what format an input has, and reads it as records.

mod cells;
mod delimited;
mod folder;
mod json;
mod parquet;
mod text;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use kengine_base::setting::{FIELD, TEXT_FIELD, WINDOW};
use kengine_store::Lines;
use kengine_store::plan::{InputFormat, Reading};
use serde_json::{Map, Value as Json};

use crate::mapping::Mapping;
pub(super) use folder::read as read_folder;

/// The number of leading bytes that are read to detect the format.
const SNIFFED_BYTES: u64 = 4;
const PARQUET_MARK: &[u8] = b"PAR1";

/// The text of a document, a piece at a time.
pub(super) type Pieces<'a> = &'a mut dyn Iterator<Item = Result<String>>;

pub(super) struct Record<'a> {
    /// Where the record stood, such as "items.csv, line 3", for error messages.
    pub place: String,
    /// The labels that come from where the record stood, such as its file in a folder.
    pub labels: Map<String, Json>,
    pub body: Body<'a>,
}

pub(super) enum Body<'a> {
    Fields {
        /// An error here is this record's alone, and the next can still be read.
        fields: Result<Map<String, Json>>,
        /// Whether the record's objects have a null for each key that only other records have.
        is_padded: bool,
    },
    Line(String),
    /// Running text, which is to be cut into windows.
    Document(Pieces<'a>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Demand {
    More,
    Enough,
}

/// Receives the records and the notes that a format's reader produces.
pub(super) struct Sink<'a> {
    reading: &'a Reading,
    mapping: &'a Mapping<'a>,
    notes: &'a mut BTreeSet<String>,
    /// The name of the current file in error messages.
    pub name: String,
    labels: Map<String, Json>,
    take: &'a mut dyn FnMut(Record) -> Result<Demand>,
    demand: Demand,
}

impl<'a> Sink<'a> {
    pub fn new(
        reading: &'a Reading,
        mapping: &'a Mapping<'a>,
        notes: &'a mut BTreeSet<String>,
        name: String,
        take: &'a mut dyn FnMut(Record) -> Result<Demand>,
    ) -> Self {
        Self { reading, mapping, notes, name, labels: Map::new(), take, demand: Demand::More }
    }

    pub fn wants_more(&self) -> bool {
        self.demand == Demand::More
    }

    fn at_line(&self, line: u64) -> String {
        format!("{}, line {line}", self.name)
    }

    fn record(&mut self, place: String, body: Body) -> Result<()> {
        self.demand = (self.take)(Record { place, labels: self.labels.clone(), body })?;
        Ok(())
    }

    pub fn item(&mut self, place: String, fields: Result<Map<String, Json>>) -> Result<()> {
        self.record(place, Body::Fields { fields, is_padded: false })
    }

    /// Reads on with one of the methods of [`Lines`]. The file seems to end once no more records are wanted.
    fn next<T>(&self, lines: &mut Lines, read: fn(&mut Lines) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.wants_more() { read(lines).with_context(|| self.at_line(lines.number())) } else { Ok(None) }
    }
}

fn format_of_name(name: &str) -> Option<InputFormat> {
    let name = name.to_lowercase();
    match Path::new(name.strip_suffix(".gz").unwrap_or(&name)).extension()?.to_str()? {
        "jsonl" | "ndjson" | "json" => Some(InputFormat::Json),
        "csv" | "tsv" | "tab" => Some(InputFormat::Csv),
        "parquet" | "pq" => Some(InputFormat::Parquet),
        "txt" | "text" | "md" | "raw" => Some(InputFormat::Text),
        _ => None,
    }
}

/// Fails if a lone source has a format that a setting does not apply to.
fn check_reading(Sink { reading, mapping, .. }: &Sink, format: InputFormat) -> Result<()> {
    if mapping.is_shared {
        return Ok(());
    }
    ensure!(
        reading.window.is_none() || format == InputFormat::Text,
        "{WINDOW} applies only to plain text that is read whole"
    );
    let has_fields = !matches!(format, InputFormat::Text | InputFormat::Lines);
    ensure!(reading.text_field.is_none() || has_fields, "{TEXT_FIELD} names a column, and plain text has none");
    ensure!(reading.fields.is_empty() || has_fields, "{FIELD} names a column, and plain text has none");
    Ok(())
}

fn sniffed(mut reader: Box<dyn Read>) -> std::io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    reader.by_ref().take(SNIFFED_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}

/// Decompresses the input if it is gzipped. Returns its first bytes, and a reader of all its contents.
fn unpacked(reader: Box<dyn Read>) -> Result<(Vec<u8>, Box<dyn Read>)> {
    let (start, reader) = match sniffed(reader)? {
        (start, reader) if start.starts_with(b"\x1f\x8b") => {
            sniffed(Box::new(MultiGzDecoder::new(BufReader::new(reader))))?
        }
        plain => plain,
    };
    let mark: &[u8] = match start[..] {
        [b'P', b'K', 3, 4] => bail!("it is a zip file or a spreadsheet: unpack it, or save it as CSV"),
        [0x28, 0xb5, 0x2f, 0xfd] | [0xfd, b'7', b'z', b'X'] => bail!("it is compressed, and not by gzip: unpack it"),
        // UTF-16 without a byte-order mark is recognised by two leading ASCII characters, and given its mark.
        [1..128, 0, 1..128, 0] => b"\xff\xfe",
        [0, 1..128, 0, 1..128] => b"\xfe\xff",
        _ => b"",
    };
    Ok((start, Box::new(mark.chain(reader))))
}

/// Reads the records of a file. Parquet is read in place, so that its first rows cost no copy of the rest.
pub(super) fn read_file(mut file: File, fallback: InputFormat, sink: &mut Sink) -> Result<()> {
    if file.metadata()?.is_file() && matches!(sink.reading.format, None | Some(InputFormat::Parquet)) {
        let (start, _) = sniffed(Box::new(file.try_clone()?)).with_context(|| format!("cannot read {}", sink.name))?;
        if start == PARQUET_MARK {
            return check_reading(sink, InputFormat::Parquet).and_then(|()| parquet::read(Ok(file), sink));
        }
        file.seek_relative(-(start.len() as i64))?;
    }
    read(Box::new(file), fallback, sink)
}

/// Reads the records of a stream. `fallback` is the format if neither the user, the contents nor the name gives one.
pub(super) fn read(reader: Box<dyn Read>, fallback: InputFormat, sink: &mut Sink) -> Result<()> {
    let (start, reader) = unpacked(reader).with_context(|| format!("cannot read {}", sink.name))?;
    let by_contents = (start == PARQUET_MARK).then_some(InputFormat::Parquet);
    let format = sink.reading.format.or(by_contents).or(format_of_name(&sink.name)).unwrap_or(fallback);
    check_reading(sink, format)?;
    let read = match format {
        InputFormat::Parquet => return parquet::read(parquet::copied(reader), sink),
        InputFormat::Json => json::read,
        InputFormat::Csv => delimited::read,
        InputFormat::Text => text::read_document,
        InputFormat::Lines => text::read_lines,
    };
    let mut lines = Lines::new(reader);
    read(&mut lines, sink)?;
    sink.notes
        .extend(lines.is_windows_1252().then(|| format!("{} is not UTF-8, and was read as Windows-1252", sink.name)));
    Ok(())
}

#[cfg(test)]
mod tests;
