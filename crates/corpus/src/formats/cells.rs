//! Splits delimited text into cells. The `csv` crate takes any stray quote without a word, and so loses text.

use anyhow::{Result, bail};

/// For a file of one column.
pub(super) const NO_DELIMITER: char = '\0';

#[derive(Debug, PartialEq)]
pub(super) struct Cell {
    pub text: String,
    pub is_quoted: bool,
}

/// A row, which may take several lines.
#[derive(Default)]
pub(super) struct Splitter {
    pub cells: Vec<Cell>,
    /// A quoted cell that has not ended.
    open: Option<String>,
}

impl Splitter {
    /// Says whether the row is complete.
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
                    // Such files are often written without any quoting.
                    Some(_) if ['\t', NO_DELIMITER].contains(&delimiter) && opened.is_some() => {}
                    Some(_) => bail!("text follows a closing quote: inside a quoted cell, write each quote twice"),
                }
            }
            self.cells.push(cell.unwrap_or_else(|| {
                let text;
                (text, rest) = start.split_at(start.find(delimiter).unwrap_or(start.len()));
                Cell { text: text.to_owned(), is_quoted: false }
            }));
            let Some(after) = rest.strip_prefix(delimiter) else { return Ok(true) };
            rest = after;
        }
    }
}

/// Adds to `text` up to the closing quote, and returns what follows that, if the line has one.
fn unquote(mut text: String, mut rest: &str) -> (String, Option<&str>) {
    while let Some((part, after)) = rest.split_once('"') {
        text.push_str(part);
        let Some(after) = after.strip_prefix('"') else { return (text, Some(after)) };
        text.push('"');
        rest = after;
    }
    (text + rest, None)
}
