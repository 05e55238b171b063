//! Splits delimited text into cells. The `csv` crate is not used, because it silently accepts stray quotes and so loses
//! text.

use anyhow::{Result, bail, ensure};

/// The stand-in delimiter for a file that has only one column.
pub(super) const NO_DELIMITER: char = '\0';

const MAX_CELLS: usize = 100_000;

#[derive(Debug, PartialEq)]
pub(super) struct Cell {
    pub text: String,
    pub is_quoted: bool,
}

/// Collects the cells of one row, which may span several lines.
#[derive(Default)]
pub(super) struct Splitter {
    pub cells: Vec<Cell>,
    /// The text so far of a quoted cell that continues on the next line.
    open: Option<String>,
}

impl Splitter {
    /// Adds the cells of one line, and returns whether the row is now complete.
    pub fn add_line(&mut self, mut rest: &str, delimiter: char) -> Result<bool> {
        loop {
            let (start, continued) = (rest, self.open.take());
            let opened = rest.trim_start_matches(' ').strip_prefix('"').filter(|_| continued.is_none());
            let mut cell = None;
            if opened.is_some() || continued.is_some() {
                let (text, after) = unquote(continued.unwrap_or_default(), opened.unwrap_or(rest));
                match after.map(|after| after.trim_start_matches(' ')) {
                    None => {
                        self.open = Some(text + "\n");
                        return Ok(false);
                    }
                    Some(after) if after.is_empty() || after.starts_with(delimiter) => {
                        (cell, rest) = (Some(Cell { text, is_quoted: true }), after);
                    }
                    // TSV and one-column files are often written without quoting, so the quote is plain text.
                    Some(_) if ['\t', NO_DELIMITER].contains(&delimiter) && opened.is_some() => {}
                    Some(_) => bail!("text follows a closing quote: inside a quoted cell, write each quote twice"),
                }
            }
            self.cells.push(cell.unwrap_or_else(|| {
                let text;
                (text, rest) = start.split_at(start.find(delimiter).unwrap_or(start.len()));
                Cell { text: text.to_owned(), is_quoted: false }
            }));
            ensure!(self.cells.len() <= MAX_CELLS, "the row has more cells than the limit of {MAX_CELLS}");
            let Some(after) = rest.strip_prefix(delimiter) else { return Ok(true) };
            rest = after;
        }
    }
}

/// Appends to `text` up to the closing quote. Also returns the rest of the line, if the quote closes on this line.
fn unquote(mut text: String, mut rest: &str) -> (String, Option<&str>) {
    while let Some((part, after)) = rest.split_once('"') {
        text.push_str(part);
        let Some(after) = after.strip_prefix('"') else { return (text, Some(after)) };
        text.push('"');
        rest = after;
    }
    (text + rest, None)
}
