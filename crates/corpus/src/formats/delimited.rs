//! CSV and TSV. The header is the first line that names the content's column, and it shows the delimiter.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::FIELD;
use kengine_store::MAX_LINE_MIB;
use serde_json::{Map, Value as Json};

use super::cells::{Cell, NO_DELIMITER, Splitter};
use super::{Lines, Sink};
use crate::mapping::Mapping;
use crate::names::plain;
use crate::values::check_count;

const DELIMITERS: [char; 5] = ['|', ';', '\t', ',', NO_DELIMITER];

/// The most title lines that may stand above the header.
const MAX_TITLE_LINES: usize = 30;

/// A longer line is no header, and is not cut up in every way to see whether it is one.
const MAX_HEADER_BYTES: usize = 1 << 20;

/// Returns the delimiter and the column names, if `line` is a header.
pub(super) fn header(line: &str, mapping: &Mapping) -> Option<(char, Vec<String>)> {
    if line.len() > MAX_HEADER_BYTES {
        return None;
    }
    let split = |delimiter: char| {
        let mut row = Splitter::default();
        let names = row.add_line(line, delimiter).ok()?.then(|| row.cells.into_iter().map(|cell| cell.text));
        Some((delimiter, names?.collect::<Vec<_>>()))
    };
    let has_content = |(_, names): &(char, Vec<String>)| names.iter().any(|name| mapping.is_content(name));
    DELIMITERS.into_iter().filter_map(split).filter(has_content).max_by_key(|(_, names)| names.len())
}

struct Layout<'a> {
    delimiter: char,
    /// The column names. A column without a name has an empty string.
    names: Vec<String>,
    /// Whether a space follows each delimiter of the header.
    is_spaced: bool,
    mapping: &'a Mapping<'a>,
}

pub(super) fn read(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let Some(mut layout) = find_header(lines, sink)? else { return Ok(()) };
    let mut has_items = false;
    while let Some(line) = sink.next(lines, Lines::next_line)? {
        let place = sink.at_line(lines.number());
        if let Some(own) = header(&line, layout.mapping).filter(|(_, names)| !has_items && layout.was_title_of(names)) {
            layout = Layout::new(own, true, &place, sink)?;
            continue;
        }
        let cells = layout.row(line, lines, sink).with_context(|| place.clone())?;
        let is_short = cells.iter().all(|cell| cell.text.len() <= MAX_HEADER_BYTES);
        if is_short && cells.iter().map(|cell| plain(&cell.text)).eq(layout.names.iter().cloned()) {
            sink.notes.insert(format!("{} repeats its header, as joined files do, and that was left out", sink.name));
        } else if cells.iter().any(|cell| !cell.text.trim().is_empty()) {
            has_items = true;
            sink.item(place, layout.fields(cells))?;
        }
    }
    Ok(())
}

/// Whether `names` includes a well-known column, so that the line is almost certainly a header.
fn has_known_companion(names: &[String]) -> bool {
    names.iter().any(|name| ["id", "continuation", "choices"].contains(&&plain(name)[..]))
}

fn find_header<'a>(lines: &mut Lines, sink: &mut Sink<'a>) -> Result<Option<Layout<'a>>> {
    let (mapping, mut titles) = (sink.mapping, Vec::<(u64, String)>::new());
    let wanted = format!("{} ({FIELD} names another)", mapping.content_columns().join(", "));
    while let Some(line) = sink.next(lines, Lines::next_line)?.filter(|_| titles.len() <= MAX_TITLE_LINES) {
        let Some((delimiter, names)) = header(&line, mapping) else {
            titles.extend(line.contains(char::is_alphanumeric).then(|| (lines.number(), line)));
            continue;
        };
        // A row of data may hold the word "text" too, so check whether the first line could be the real header.
        let is_name = |cell: &str| !cell.starts_with(' ') && (1..=2).contains(&cell.split_whitespace().count());
        let is_rival = |(_, title): &&(u64, String)| {
            title.split(delimiter).count() == names.len() && title.split(delimiter).all(is_name)
        };
        let is_sure = names.len() == 1
            || has_known_companion(&names)
            || mapping.text_field.is_some()
            || !mapping.fields.is_empty();
        if !is_sure && let Some((rival, _)) = titles.first().filter(is_rival) {
            let place = sink.at_line(*rival);
            bail!(
                "{place}: this may be the header, but it has no column named {wanted}. If line {} is, remove this",
                lines.number()
            );
        }
        return Layout::new((delimiter, names), !titles.is_empty(), &sink.at_line(lines.number()), sink).map(Some);
    }
    let Some((number, first)) = titles.first() else { return Ok(None) };
    let shown: String = first.chars().take(300).collect();
    bail!("{}: no header has a column named {wanted}. The file begins with {shown}", sink.at_line(*number))
}

impl<'a> Layout<'a> {
    fn new((delimiter, spelt): (char, Vec<String>), has_title: bool, place: &str, sink: &mut Sink<'a>) -> Result<Self> {
        let (names, mut seen) =
            (spelt.iter().map(|name| plain(name)).collect::<Vec<_>>(), std::collections::HashSet::new());
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!("{place}: two columns have the name {name}");
        }
        sink.notes.extend(has_title.then(|| format!("{place} is the header, and what stands above it was left out")));
        let is_spaced = spelt.len() > 1 && spelt[1..].iter().all(|name| name.starts_with(' '));
        Ok(Self { delimiter, names, is_spaced, mapping: sink.mapping })
    }

    /// Whether the supposed header was only a title with the word "text" in it, and `next` is the real header.
    fn was_title_of(&self, next: &[String]) -> bool {
        let is_heading = |name: &String| !name.starts_with(' ') && name.split_whitespace().count() <= 2;
        let is_lone_word = self.names.iter().filter(|name| !name.is_empty()).count() == 1;
        let is_better = has_known_companion(next) || (is_lone_word && next.iter().all(is_heading));
        next.len() > 1 && is_better && !has_known_companion(&self.names)
    }

    fn row(&self, mut line: String, lines: &mut Lines, sink: &Sink) -> Result<Vec<Cell>> {
        let is_whole_row = |line: &str| self.delimiter == '\t' && line.matches('\t').count() + 1 == self.names.len();
        let (mut row, mut bytes, mut may_be_rows) = (Splitter::default(), 0, is_whole_row(&line));
        while !row.add_line(&line, self.delimiter)? {
            bytes += line.len() + 1;
            let next = sink.next(lines, Lines::next_line)?.filter(|_| bytes <= MAX_LINE_MIB << 20);
            line = next.context("a quote opens a cell and is never closed")?;
            may_be_rows &= line.is_empty() || is_whole_row(&line);
        }
        ensure!(
            bytes == 0 || !may_be_rows,
            "a quote here closes on line {}, so this may be one row or several: save the file with quoted cells, or \
             as JSON Lines",
            lines.number()
        );
        Ok(row.cells)
    }

    fn fields(&self, mut cells: Vec<Cell>) -> Result<Map<String, Json>> {
        let (found, named) =
            (cells.len(), self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        let has_more = cells.iter().skip(named).any(|cell| !cell.text.trim().is_empty());
        ensure!(
            !has_more,
            "the row has {found} cells, and the header {named}: quote a cell that holds {:?}",
            self.delimiter
        );
        ensure!(
            found >= named,
            "the row has only {found} of the header's {named} cells: quote a cell that holds a line break, and remove \
             any footer"
        );
        if self.is_spaced && cells[1..named].iter().all(|cell| cell.is_quoted || cell.text.starts_with(' ')) {
            for (cell, name) in cells.iter_mut().zip(&self.names).skip(1).filter(|(cell, _)| !cell.is_quoted) {
                ensure!(
                    !self.mapping.is_verbatim(name),
                    "the space before the {name} may be padding or part of it: quote the cell"
                );
                cell.text = cell.text.get(1..).unwrap_or_default().to_owned();
            }
        }
        let mut fields = Map::new();
        for (column, (name, Cell { text, .. })) in (1..).zip(self.names.iter().zip(cells)) {
            let is_filled = !text.trim().is_empty() || (!text.is_empty() && self.mapping.is_verbatim(name));
            match (name.is_empty(), is_filled) {
                (true, false) => None,
                (false, false) => fields.insert(name.clone(), Json::Null),
                (true, true) => fields.insert(format!("column_{column}"), self.value(name, text)?),
                (false, true) => fields.insert(name.clone(), self.value(name, text)?),
            };
        }
        ensure!(
            fields.iter().any(|(name, value)| !value.is_null() && self.mapping.is_content(name)),
            "the row's text is empty"
        );
        Ok(fields)
    }

    fn value(&self, name: &str, text: String) -> Result<Json> {
        let trimmed = text.trim();
        match name {
            "input_ids" => {
                let ids = trimmed.trim_matches(['[', ']']).split([',', ' ', '\n']).filter(|id| !id.is_empty());
                check_count(ids.clone().count()).map(|()| ids.map(scalar).collect())
            }
            "text" | "prompt" => Ok(text.into()),
            _ if self.mapping.is_content(name) || self.mapping.is_verbatim(name) => Ok(text.into()),
            // A probe option stays text, which the probe parses as it does a value of `--set`.
            _ if name.contains('.') => Ok(trimmed.into()),
            _ => Ok(scalar(trimmed)),
        }
    }
}

/// Parses a cell as a number, a boolean or text. It is a number only if it would be written back the same way, so that
/// 007 and 1e5 stay text.
fn scalar(text: &str) -> Json {
    match serde_json::from_str::<serde_json::Number>(text) {
        Ok(number) if number.to_string() == text => number.into(),
        _ if text.eq_ignore_ascii_case("true") => true.into(),
        _ if text.eq_ignore_ascii_case("false") => false.into(),
        _ => text.into(),
    }
}
