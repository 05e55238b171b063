//! Tells what format an input has, and reads it as records.

mod cells;
mod delimited;
mod folder;
mod json;
mod parquet;
mod text;

use std::collections::BTreeSet;
use std::io::{BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use kengine_base::setting::{TEXT_FIELD, WINDOW};
use kengine_store::Lines;
use kengine_store::plan::{InputFormat, Reading};
use serde_json::{Map, Value as Json};

pub(super) use folder::read as read_folder;

/// The number of leading bytes that are read to detect the format.
const SNIFFED_BYTES: u64 = 4;

pub(super) struct Record {
    /// Where the record stood, such as "items.csv, line 3", for error messages.
    pub place: String,
    pub fields: Map<String, Json>,
    /// Whether the record's `text` is a document that is to be cut into windows.
    pub is_document: bool,
}

/// Receives the records and the notes that a format's reader produces.
pub(super) struct Sink<'a> {
    pub reading: &'a Reading,
    pub notes: &'a mut BTreeSet<String>,
    /// The name of the current file in error messages.
    pub name: String,
    pub take: &'a mut dyn FnMut(Record) -> Result<()>,
}

impl Sink<'_> {
    fn at_line(&self, line: u64) -> String {
        format!("{}, line {line}", self.name)
    }

    pub fn item(&mut self, place: String, fields: Result<Map<String, Json>>) -> Result<()> {
        let fields = fields.with_context(|| place.clone())?;
        (self.take)(Record { place, fields, is_document: false })
    }

    fn next_line(&self, lines: &mut Lines) -> Result<Option<String>> {
        lines.next_line().with_context(|| self.at_line(lines.number()))
    }

    fn next_filled(&self, lines: &mut Lines) -> Result<Option<String>> {
        lines.next_filled().with_context(|| self.at_line(lines.number()))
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

fn check_reading(reading: &Reading, format: InputFormat) -> Result<()> {
    ensure!(
        reading.window.is_none() || format == InputFormat::Text,
        "{WINDOW} applies only to plain text that is read whole"
    );
    let has_fields = !matches!(format, InputFormat::Text | InputFormat::Lines);
    ensure!(reading.text_field.is_none() || has_fields, "{TEXT_FIELD} names a column, and plain text has none");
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

/// Reads the records of one file. `fallback` is the format if neither the user, the contents nor the name gives one.
pub(super) fn read(reader: Box<dyn Read>, fallback: InputFormat, sink: &mut Sink) -> Result<()> {
    let (start, reader) = unpacked(reader).with_context(|| format!("cannot read {}", sink.name))?;
    let by_contents = (start == b"PAR1").then_some(InputFormat::Parquet);
    let format = sink.reading.format.or(by_contents).or(format_of_name(&sink.name)).unwrap_or(fallback);
    check_reading(sink.reading, format)?;
    let read = match format {
        InputFormat::Parquet => return parquet::read(reader, sink),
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
