//! Plain text: one document, or an item on each line.

use anyhow::{Result, bail, ensure};
use kengine_base::setting::INPUT_FORMAT;
use kengine_store::MAX_LINE_MIB;
use serde_json::{Map, Value as Json};

use super::{Lines, Record, Sink, delimited};

fn with_text(text: String) -> Map<String, Json> {
    Map::from_iter([("text".into(), text.into())])
}

pub(super) fn read_lines(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    while let Some(line) = sink.next_filled(lines)? {
        sink.item(sink.at_line(lines.number()), Ok(with_text(line)))?;
    }
    Ok(())
}

/// Reads a whole file as one document, without the blank lines around it and with `\n` for every line ending.
pub(super) fn read_document(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let mut text = String::new();
    while let Some(line) = sink.next_line(lines)? {
        if text.is_empty() && line.trim().is_empty() {
            continue;
        }
        if text.is_empty()
            && sink.reading.format.is_none()
            && let Some(format) = other_format(&line)
        {
            bail!("{}: this looks like {format}: give {INPUT_FORMAT} {format}, or text", sink.at_line(lines.number()));
        }
        text.extend([&line, "\n"]);
        ensure!(
            text.len() <= MAX_LINE_MIB << 20,
            "{} is past the limit of {MAX_LINE_MIB} MiB for one text: split it",
            sink.name
        );
    }
    text.truncate(text.trim_end().len());
    if text.is_empty() {
        sink.notes.insert(format!("{} is empty, and was left out", sink.name));
        return Ok(());
    }
    (sink.take)(Record { place: sink.name.clone(), fields: with_text(text), is_document: true })
}

/// Names the format that a supposed text file seems to have instead. Spreadsheets save tables as `.txt` too.
fn other_format(first_line: &str) -> Option<&'static str> {
    let is_json = serde_json::from_str::<Map<String, Json>>(first_line).is_ok();
    let is_short = |cell: &String| cell.split_whitespace().count() <= 2;
    let is_table =
        delimited::header(first_line, None).is_some_and(|(_, cells)| cells.len() > 1 && cells.iter().all(is_short));
    is_json.then_some("jsonl").or(is_table.then_some("csv"))
}
