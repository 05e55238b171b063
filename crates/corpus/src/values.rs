//! The values of fields, as data sets store them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use kengine_base::replace_non_finite;
use serde_json::Value as Json;

/// The most values in one item. That is room for `input_ids`, a mask and labels in a context of a million tokens.
const MAX_VALUES: usize = 1 << 22;

/// Follows a JSON text byte by byte, to tell the bytes of its strings from those of its structure.
#[derive(Default)]
pub(crate) struct Quoting {
    is_open: bool,
    is_escaped: bool,
}

impl Quoting {
    /// Takes the next byte, and returns whether it lies outside every string.
    pub fn is_structure(&mut self, byte: u8) -> bool {
        let was_open = self.is_open;
        self.is_open ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = self.is_open && byte == b'\\' && !self.is_escaped;
        !was_open && !self.is_open
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }
}

/// A parsed value takes some 40 times the memory of its text, so values are counted first.
pub(crate) fn check_count(values: usize) -> Result<()> {
    ensure!(
        values <= MAX_VALUES,
        "the item has {values} values, which is too long for any model's context and past the limit of {MAX_VALUES}"
    );
    Ok(())
}

/// Parses JSON as Python writes it. NaN is a missing value, as in data frames, and an infinity becomes text.
pub(crate) fn parse(text: &str) -> Result<Json> {
    if text.len() > MAX_VALUES {
        let mut quoting = Quoting::default();
        check_count(text.bytes().filter(|&byte| quoting.is_structure(byte) && b",[".contains(&byte)).count())?;
    }
    let text = replace_non_finite(text, |word| if word == "NaN" { "null".into() } else { format!("\"{word}\"") });
    serde_json::from_str(&text)
        .map_err(|error| anyhow!("not valid JSON: {}", error.to_string().replace(" at line 1 column ", " at column ")))
}

/// Parses a list or an object that a table's cell holds as JSON text. Any other value is returned as it is.
pub(crate) fn unquoted(value: Json) -> Result<Json> {
    match value.as_str().map(str::trim) {
        Some(text) if text.starts_with(['[', '{']) => parse(text),
        _ => Ok(value),
    }
}

pub(crate) fn string(value: Json, what: &str) -> Result<String> {
    let Json::String(text) = value else { bail!("{what} must be a string") };
    Ok(text)
}

pub(crate) fn list(value: Json, what: &str) -> Result<Vec<Json>> {
    let value = unquoted(value).with_context(|| format!("{what} must be a list in JSON, with double quotes"))?;
    let Json::Array(elements) = value else { bail!("{what} must be a list") };
    ensure!(!elements.is_empty(), "{what} is empty");
    Ok(elements)
}

/// Reads a non-negative integer. `3.0` counts, because data frames write an integer column with gaps as floats.
pub(crate) fn whole_number(value: &Json) -> Option<u64> {
    value
        .as_u64()
        .or_else(|| value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64))
}
