//! CSV and TSV. The header is the first line that names the content's column, and it shows the delimiter.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value as Json};

use super::super::lines::MAX_LINE_MIB;
use super::super::names::{CONTENT, is_content, plain};
use super::cells::{Cell, NO_DELIMITER, Splitter};
use super::{Lines, Sink};

const DELIMITERS: [char; 5] = ['|', ';', '\t', ',', NO_DELIMITER];
/// Above the header.
const MAX_TITLE_LINES: usize = 30;

/// The delimiter and the names, if `line` is a header.
pub(super) fn header(line: &str, text_field: Option<&str>) -> Option<(char, Vec<String>)> {
    let split = |delimiter: char| {
        let mut row = Splitter::default();
        let names = row.add_line(line, delimiter).ok()?.then(|| row.cells.into_iter().map(|cell| cell.text));
        Some((delimiter, names?.collect::<Vec<_>>()))
    };
    let has_content = |(_, names): &(char, Vec<String>)| names.iter().any(|name| is_content(name, text_field));
    DELIMITERS.into_iter().filter_map(split).filter(has_content).max_by_key(|(_, names)| names.len())
}

struct Layout<'a> {
    delimiter: char,
    /// A column without a name has an empty one.
    names: Vec<String>,
    /// Whether a space follows each delimiter of the header.
    is_spaced: bool,
    text_field: Option<&'a str>,
}

pub(super) fn read(lines: &mut Lines, sink: &mut Sink) -> Result<()> {
    let Some(layout) = find_header(lines, sink)? else { return Ok(()) };
    while let Some(mut line) = sink.next_line(lines)? {
        let (place, mut row, mut bytes) = (sink.at_line(lines.number()), Splitter::default(), 0);
        while !row.add_line(&line, layout.delimiter).with_context(|| place.clone())? {
            bytes += line.len() + 1;
            let next = sink.next_line(lines)?.filter(|_| bytes <= MAX_LINE_MIB << 20);
            line = next.with_context(|| format!("{place}: a quote opens a cell and is never closed"))?;
        }
        let is_blank = row.cells.iter().all(|cell| cell.text.trim().is_empty());
        // Files that were joined repeat their header.
        let is_header =
            layout.names.len() > 1 && row.cells.iter().map(|cell| plain(&cell.text)).eq(layout.names.iter().cloned());
        if !is_blank && !is_header {
            sink.item(place, layout.fields(row.cells))?;
        }
    }
    Ok(())
}

fn find_header<'a>(lines: &mut Lines, sink: &mut Sink<'a>) -> Result<Option<Layout<'a>>> {
    let (text_field, mut titles) = (sink.reading.text_field.as_deref(), Vec::new());
    while let Some(line) = sink.next_line(lines)?.filter(|_| titles.len() <= MAX_TITLE_LINES) {
        let Some((delimiter, spelt)) = header(&line, text_field) else {
            titles.extend(line.contains(char::is_alphanumeric).then(|| (lines.number(), line)));
            continue;
        };
        let (names, place) = (spelt.iter().map(|name| plain(name)).collect::<Vec<_>>(), sink.at_line(lines.number()));
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!("{place}: two columns have the name {name}");
        }
        sink.notes
            .extend(titles.first().map(|_| format!("{place} is the header, and what stands above it was left out")));
        let is_spaced = spelt.len() > 1 && spelt[1..].iter().all(|name| name.starts_with(' '));
        return Ok(Some(Layout { delimiter, names, is_spaced, text_field }));
    }
    let Some((number, first)) = titles.first() else { return Ok(None) };
    let wanted = text_field.map_or(format!("{} (--text-field names another)", CONTENT.join(", ")), str::to_owned);
    let shown: String = first.chars().take(100).collect();
    bail!("{}: no header has a column named {wanted}. The file begins with {shown}", sink.at_line(*number))
}

impl Layout<'_> {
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
            "the row has only {found} of the header's {named} cells: quote a cell that holds a line break, and remove any footer"
        );
        if self.is_spaced && cells[1..named].iter().all(|cell| cell.is_quoted || cell.text.starts_with(' ')) {
            for (cell, name) in cells.iter_mut().zip(&self.names).skip(1).filter(|(cell, _)| !cell.is_quoted) {
                ensure!(
                    name != "continuation",
                    "the space before the continuation may be padding or part of it: quote the cell"
                );
                cell.text = cell.text.get(1..).unwrap_or_default().to_owned();
            }
        }
        let mut fields = Map::new();
        for (column, (name, Cell { text, .. })) in (1..).zip(self.names.iter().zip(cells)) {
            if !text.trim().is_empty() || (name == "continuation" && !text.is_empty()) {
                let name = if name.is_empty() { format!("column_{column}") } else { name.clone() };
                fields.insert(name.clone(), self.value(&name, text)?);
            }
        }
        ensure!(fields.keys().any(|name| is_content(name, self.text_field)), "the row's text is empty");
        Ok(fields)
    }

    fn value(&self, name: &str, text: String) -> Result<Json> {
        let trimmed = text.trim();
        match name {
            _ if self.text_field.is_some() && is_content(name, self.text_field) => Ok(text.into()),
            "text" | "prompt" | "continuation" => Ok(text.into()),
            "input_ids" => {
                let ids = trimmed.trim_matches(['[', ']']).split([',', ' ', '\n']).filter(|id| !id.is_empty());
                Ok(ids.map(scalar).collect())
            }
            "choices" | "messages" => serde_json::from_str(trimmed)
                .map_err(|error| anyhow!("{name} must be a list in JSON, with double quotes: {error}")),
            // A probe reads its option as it does that of --set.
            _ if name.contains('.') => Ok(trimmed.into()),
            _ => Ok(scalar(trimmed)),
        }
    }
}

/// A number only if it would be written the same way again, so that 007 and 1e5 stay text.
fn scalar(text: &str) -> Json {
    match serde_json::from_str::<serde_json::Number>(text) {
        Ok(number) if number.to_string() == text => number.into(),
        _ if text.eq_ignore_ascii_case("true") => true.into(),
        _ if text.eq_ignore_ascii_case("false") => false.into(),
        _ => text.into(),
    }
}
