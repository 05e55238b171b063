//! The lines of a text file as people save it: UTF-8 or marked UTF-16, with any line ending.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

const MAX_LINE_MIB: usize = 64;
/// A byte-order mark, which joined files have at the start of any line, and DOS's end of file.
const MARKS: [char; 2] = ['\u{feff}', '\u{1a}'];

pub(crate) struct Lines {
    reader: Box<dyn BufRead>,
    number: u64,
    after_carriage_return: bool,
}

impl Lines {
    pub fn new(reader: impl Read + 'static) -> Self {
        // Passed through, bad UTF-8 is an error below instead of a replacement character.
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        Self { reader: Box::new(BufReader::new(decoded)), number: 0, after_carriage_return: false }
    }

    /// Of the line last read, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The next line that is not blank, without the space around it.
    pub fn next_filled(&mut self) -> Result<Option<String>> {
        self.next_decoded(|bytes| {
            let line = String::from_utf8(bytes).ok().filter(|line| !line.contains('\0'));
            line.context("this is not UTF-8 text: save the file as UTF-8")
        })
    }

    /// With each line at its own number, so that a parser's errors point to it.
    pub fn whole_text(mut self, max_mib: usize) -> Result<String> {
        let (mut text, mut number) = (String::new(), 1);
        while let Some(line) = self.next_filled()? {
            text.extend((std::mem::replace(&mut number, self.number)..self.number).map(|_| '\n'));
            text.push_str(&line);
            ensure!(text.len() <= max_mib << 20, "it is larger than the limit of {max_mib} MiB");
        }
        Ok(text)
    }

    /// For a log, in which other output may be any bytes.
    pub fn next_lossy(&mut self) -> Result<Option<String>> {
        self.next_decoded(|bytes| Ok(String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn next_decoded(&mut self, decode: fn(Vec<u8>) -> Result<String>) -> Result<Option<String>> {
        while let Some(bytes) = self.next_bytes()? {
            let line = decode(bytes)?;
            let line = line.trim_matches(|letter: char| letter.is_whitespace() || MARKS.contains(&letter));
            if !line.is_empty() {
                return Ok(Some(line.to_owned()));
            }
        }
        Ok(None)
    }

    fn next_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        self.number += 1;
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
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            ensure!(line.len() <= MAX_LINE_MIB << 20, "the line is longer than the limit of {MAX_LINE_MIB} MiB");
            self.after_carriage_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }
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
            // Some lines are longer than the reader's buffer.
            let lines: Vec<String> =
                (0..below(6)).map(|_| ["é", "x", "😀"][below(3)].repeat([0, 1, 8191][below(3)])).collect();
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
    fn other_encodings_are_refused() {
        for bytes in [&b"caf\xe9\n"[..], b"a\0b\0\n\0"] {
            assert!(read(bytes.to_vec()).unwrap_err().to_string().contains("not UTF-8"));
        }
    }
}
