//! Plain text: one document, or an item on each line.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::INPUT_FORMAT;
use kengine_store::Piece;
use serde_json::{Map, Value as Json};

use super::{Body, Lines, Sink, delimited};
use crate::mapping::Mapping;

/// White space is held back until text follows it, so its length has a limit.
const MAX_BLANK_BYTES: usize = 1 << 19;

pub(super) fn read_lines(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    while let Some(line) = sink.next(lines, Lines::next_filled)? {
        sink.record(sink.at_line(lines.number()), Body::Line(line))?;
    }
    Ok(())
}

/// Reads a whole file as one document, with `\n` for every line ending and without the white space at its end.
pub(super) fn read_document(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let mut blank = String::new();
    let Some(first) = next_text(lines, &mut blank).with_context(|| sink.at_line(lines.number()))? else {
        sink.notes.insert(format!("{} is empty, and was left out", sink.name));
        return Ok(());
    };
    if let Some(format) = other_format(first.trim_start()).filter(|_| sink.reading.format.is_none()) {
        bail!("{}: this looks like {format}: give {INPUT_FORMAT} {format}, or text", sink.at_line(lines.number()));
    }
    let next = || next_text(lines, &mut blank).with_context(|| format!("line {}", lines.number())).transpose();
    sink.record(sink.name.clone(), Body::Document(&mut [Ok(first)].into_iter().chain(std::iter::from_fn(next))))
}

/// Returns the next piece that is not blank, with the white space before it. That which follows it waits in `blank`.
fn next_text(lines: &mut Lines, blank: &mut String) -> Result<Option<String>> {
    while let Some(Piece { text, ends_line }) = lines.next_piece()? {
        let (words, end) = text.split_at(text.trim_end().len());
        let found = (!words.is_empty()).then(|| std::mem::take(blank) + words);
        blank.extend([end, if ends_line { "\n" } else { "" }]);
        if found.is_some() {
            return Ok(found);
        }
        ensure!(blank.len() <= MAX_BLANK_BYTES, "there are over {MAX_BLANK_BYTES} bytes of white space in a row");
    }
    Ok(None)
}

/// Names the format that a supposed text file seems to have instead. Spreadsheets save tables as `.txt` too.
fn other_format(first_line: &str) -> Option<&'static str> {
    let is_json = serde_json::from_str::<Map<String, Json>>(first_line).is_ok();
    let is_short = |cell: &String| cell.split_whitespace().count() <= 2;
    let is_table = delimited::header(first_line, &Mapping::default())
        .is_some_and(|(_, cells)| cells.len() > 1 && cells.iter().all(is_short));
    is_json.then_some("jsonl").or(is_table.then_some("csv"))
}
