//! JSON Lines, an array, or objects that each take several lines. Only one item is in memory at a time.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::INPUT_FORMAT;
use kengine_store::{MAX_LINE_MIB, Piece};
use serde_json::{Map, Value as Json};

use super::{Lines, Sink};
use crate::values::{self, Quoting};

pub(super) fn read(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let Piece { mut text, ends_line } = loop {
        match sink.next(lines, Lines::next_piece)? {
            Some(piece) if piece.text.trim().is_empty() => {}
            Some(piece) => break piece,
            None => return Ok(()),
        }
    };
    if text.trim_start().starts_with('[') || text.trim() == "{" {
        return read_document(Piece { text: text.trim_start().into(), ends_line }, lines, sink);
    }
    if !ends_line {
        text += &sink.next(lines, Lines::next_line)?.unwrap_or_default();
    }
    let mut next = Some(text);
    while let Some(line) = next {
        sink.item(sink.at_line(lines.number()), object(line.trim()))?;
        next = sink.next(lines, Lines::next_filled)?;
    }
    Ok(())
}

fn object(line: &str) -> Result<Map<String, Json>> {
    ensure!(
        line.starts_with('{'),
        "expected a JSON object on each line, such as {{\"text\": \"...\"}} ({INPUT_FORMAT} reads others)"
    );
    element(line)
}

fn element(text: &str) -> Result<Map<String, Json>> {
    match values::parse(text)? {
        Json::Object(fields) => Ok(fields),
        text @ Json::String(_) => Ok(Map::from_iter([("text".into(), text)])),
        _ => bail!("expected a JSON object or a string for each item"),
    }
}

fn read_document(first: Piece, lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let expects = if first.text.starts_with('[') { Expected::Array } else { Expected::Object };
    let (mut splitter, mut next, mut index) = (Splitter { expects, ..Splitter::default() }, Some(first), 0);
    while let Some(Piece { text, ends_line }) = next {
        for letter in text.chars().chain(ends_line.then_some('\n')) {
            let found = splitter.push(letter, lines.number()).with_context(|| sink.at_line(lines.number()))?;
            let Some(text) = found else { continue };
            sink.item(format!("{} (item {index})", sink.at_line(splitter.line)), element(&text))?;
            index += 1;
            if !sink.wants_more() {
                return Ok(());
            }
        }
        next = sink.next(lines, Lines::next_piece)?;
    }
    let is_whole = splitter.item.is_empty() && matches!(splitter.expects, Expected::End | Expected::Object);
    ensure!(is_whole, "{}: not valid JSON: the file ends within item {index}", sink.at_line(lines.number() - 1));
    Ok(())
}

/// What may come next between a document's items.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Array,
    FirstElement,
    Element,
    Comma,
    End,
    /// The document is no array, but objects one after the other.
    Object,
}

/// Finds where a document's items begin and end. Their contents are left to the parser, which can neither stop after a
/// few elements of an array nor read Python's `NaN`.
#[derive(Default)]
struct Splitter {
    expects: Expected,
    /// The text of the item that has begun, and the number of its first line.
    item: String,
    line: u64,
    quoting: Quoting,
    depth: usize,
}

impl Splitter {
    /// Takes the next character, and returns the text of an item if that is its last.
    fn push(&mut self, letter: char, line: u64) -> Result<Option<String>> {
        if self.item.is_empty() {
            if !self.begins_item(letter)? {
                return Ok(None);
            }
            self.line = line;
        }
        self.item.push(letter);
        ensure!(self.item.len() <= MAX_LINE_MIB << 20, "an item is longer than the limit of {MAX_LINE_MIB} MiB");
        if self.quoting.is_structure(letter.try_into().unwrap_or(u8::MAX)) {
            self.depth =
                self.depth + usize::from(matches!(letter, '{' | '[')) - usize::from(matches!(letter, '}' | ']'));
        }
        Ok((self.depth == 0 && !self.quoting.is_open()).then(|| std::mem::take(&mut self.item)))
    }

    fn begins_item(&mut self, letter: char) -> Result<bool> {
        use Expected::{Array, Comma, Element, End, FirstElement, Object};
        let is_item;
        (self.expects, is_item) = match (self.expects, letter) {
            (same, _) if letter.is_whitespace() => (same, false),
            (Array, '[') => (FirstElement, false),
            (FirstElement | Comma, ']') => (End, false),
            (Comma, ',') => (Element, false),
            (FirstElement | Element, '{' | '"') => (Comma, true),
            (Object, '{') => (Object, true),
            (FirstElement | Element, _) if letter != ']' && letter != ',' => {
                bail!("expected a JSON object or a string for each item")
            }
            _ => bail!("not valid JSON: {letter:?} cannot stand between the items"),
        };
        Ok(is_item)
    }
}
