//! Reads the lines of a text file as people save it: in UTF-8, UTF-16 with a byte-order mark, or Windows-1252, and with
//! any line ending.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

pub const MAX_LINE_MIB: usize = 64;
const NOT_TEXT: &str = "this is not UTF-8 text: save the file as UTF-8";

/// The characters that are trimmed from both ends of a line: the byte-order mark, which concatenated files can have at
/// the start of any line, and DOS's end-of-file mark.
const MARKS: [char; 2] = ['\u{feff}', '\u{1a}'];

/// A long line is handed out in pieces of about this size.
const PIECE_BYTES: usize = 1 << 16;

/// A whole line or a part of one, without the line ending.
pub struct Piece {
    pub text: String,
    pub ends_line: bool,
}

pub struct Lines {
    reader: Box<dyn BufRead>,
    number: u64,
    after_carriage_return: bool,
    /// Whether the last piece left its line unfinished.
    is_within_line: bool,
    /// The number of the first line that is UTF-8 beyond ASCII.
    first_utf8: Option<u64>,
    /// The number of the first line that is Windows-1252.
    first_windows_1252: Option<u64>,
}

impl Lines {
    pub fn new(reader: impl Read + 'static) -> Self {
        // UTF-8 is passed through, so that `next_line` sees invalid bytes and not replacement characters.
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        let reader = Box::new(BufReader::new(decoded));
        Self {
            reader,
            number: 0,
            after_carriage_return: false,
            is_within_line: false,
            first_utf8: None,
            first_windows_1252: None,
        }
    }

    /// Returns the number of the line last read, counting from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn is_windows_1252(&self) -> bool {
        self.first_windows_1252.is_some()
    }

    /// Returns the next line, with its white space but without its line ending.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = None::<String>;
        while let Some(Piece { text, ends_line }) = self.next_piece()? {
            let so_far = line.get_or_insert_default();
            so_far.push_str(&text);
            check_length(so_far.len())?;
            if ends_line {
                break;
            }
        }
        Ok(line)
    }

    /// Returns the next piece of the text, for a caller that takes lines of any length.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        let begins_line = !self.is_within_line;
        let Some(bytes) = self.next_bytes(PIECE_BYTES)? else { return Ok(None) };
        ensure!(!bytes.contains(&0), NOT_TEXT);
        let (line, is_legacy) = match String::from_utf8(bytes) {
            Ok(line) => (line, false),
            Err(error) => (windows_1252(error.as_bytes()).context(NOT_TEXT)?, true),
        };
        if !line.is_ascii() {
            let first = if is_legacy { &mut self.first_windows_1252 } else { &mut self.first_utf8 };
            first.get_or_insert(self.number);
        }
        if let (Some(modern), Some(legacy)) = (self.first_utf8, self.first_windows_1252) {
            bail!("line {modern} is UTF-8, but line {legacy} is not UTF-8 text: save the whole file as UTF-8");
        }
        let ends_line = !self.is_within_line;
        let text = if begins_line { line.trim_start_matches(MARKS) } else { &line };
        Ok(Some(Piece { text: if ends_line { text.trim_end_matches(MARKS) } else { text }.to_owned(), ends_line }))
    }

    /// Returns the next line that is not blank, without the white space around it.
    pub fn next_filled(&mut self) -> Result<Option<String>> {
        self.next_trimmed(Self::next_line)
    }

    /// Returns the remaining lines, trimmed, as one text. Each keeps its line number, so that a parser's errors point
    /// to the right line of the file.
    pub fn whole_text(mut self, max_mib: usize) -> Result<String> {
        let (mut text, mut number) = (String::new(), 1);
        while let Some(line) = self.next_filled()? {
            text.extend((std::mem::replace(&mut number, self.number)..self.number).map(|_| '\n'));
            text.push_str(&line);
            ensure!(text.len() <= max_mib << 20, "it is larger than the limit of {max_mib} MiB");
        }
        Ok(text)
    }

    /// Returns the next line that is not blank, with invalid UTF-8 replaced. This suits a log, in which other programs'
    /// output may be any bytes.
    pub fn next_lossy(&mut self) -> Result<Option<String>> {
        self.next_trimmed(|lines| {
            Ok(lines.next_bytes(usize::MAX)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
        })
    }

    fn next_trimmed(&mut self, next: fn(&mut Self) -> Result<Option<String>>) -> Result<Option<String>> {
        while let Some(line) = next(self)? {
            let line = line.trim_matches(|letter: char| letter.is_whitespace() || MARKS.contains(&letter));
            if !line.is_empty() {
                return Ok(Some(line.to_owned()));
            }
        }
        Ok(None)
    }

    /// Reads to the end of the line, or to the first place after `enough` bytes where a character begins.
    fn next_bytes(&mut self, enough: usize) -> Result<Option<Vec<u8>>> {
        if !std::mem::take(&mut self.is_within_line) {
            self.number += 1;
        }
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf().context("cannot read it")?;
            if buffer.is_empty() {
                return Ok((!line.is_empty()).then_some(line));
            }
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.reader.consume(1);
                continue;
            }
            // A character of UTF-8 has at most three bytes after its first.
            let is_continuation = |byte: &u8| (0x80..0xc0).contains(byte);
            if line.len() >= enough && (!is_continuation(&buffer[0]) || line.len() - enough > 3) {
                self.is_within_line = true;
                return Ok(Some(line));
            }
            let buffer = &buffer[..enough.saturating_sub(line.len()).clamp(1, buffer.len())];
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            check_length(line.len())?;
            self.after_carriage_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }
}

fn check_length(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_LINE_MIB << 20, "the line is longer than the limit of {MAX_LINE_MIB} MiB");
    Ok(())
}

/// Decodes Windows-1252. Any bytes would decode, so this returns `None` for those that look like damaged UTF-8 or like
/// another script's encoding.
fn windows_1252(bytes: &[u8]) -> Option<String> {
    let text = encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0;
    let has_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    let has_foreign_word = bytes.windows(4).any(|run| run.iter().all(|&byte| byte >= 0xc0));
    let has_unassigned = text.contains(|letter: char| letter.is_control() && !letter.is_ascii());
    (!has_utf8 && !has_foreign_word && !has_unassigned).then(|| text.into_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    fn read(bytes: Vec<u8>) -> Result<Vec<(u64, String)>> {
        let (mut lines, mut found) = (Lines::new(Cursor::new(bytes)), Vec::new());
        while let Some(line) = lines.next_filled()? {
            found.push((lines.number(), line));
        }
        Ok(found)
    }

    #[test]
    fn every_encoding_and_ending_gives_the_same_lines() {
        let mut random = ChaCha8Rng::seed_from_u64(3);
        let mut below = |limit: u32| (random.next_u32() % limit) as usize;
        for _ in 0..300 {
            // Some lines are longer than the reader's buffer, and than a piece.
            let lines: Vec<String> =
                (0..below(6)).map(|_| ["é", "x", "x😀"][below(3)].repeat([0, 1, 8191, 65_536][below(4)])).collect();
            let expected: Vec<_> = (1..).zip(lines.clone()).filter(|(_, line)| !line.is_empty()).collect();
            let ending = ["\n", "\r\n", "\r"][below(3)];
            let text = lines.join(ending) + ["", ending][below(2)];
            let marked = format!("\u{feff}{text}");
            for bytes in [
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                marked.into_bytes(),
                text.into_bytes(),
            ] {
                assert_eq!(read(bytes).unwrap(), expected);
            }
        }
    }

    #[test]
    fn windows_1252_is_read_and_other_encodings_are_refused() {
        assert_eq!(read(b"\x93caf\xe9\x94\n".to_vec()).unwrap(), [(1, "“café”".into())]);
        let (russian, mixed, cut) = (b"\xf0\xe5\xea\xe0", b"caf\xe9\ncaf\xc3\xa9", b"caf\xc3\xa9 caf\xc3");
        for bytes in [&russian[..], mixed, cut, b"a\0b\0\n\0"] {
            assert!(read(bytes.to_vec()).unwrap_err().to_string().contains("not UTF-8"));
        }
    }
}
