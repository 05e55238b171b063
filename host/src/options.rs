//! Option values, from the command line and from the fields of an item.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value as Json, json};

use crate::{OptionKind, OptionSpec, Value};

/// After ranges are expanded.
const MAX_INTEGERS: usize = 1 << 22;

impl OptionKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::Text => "text",
            Self::Integers => "integers",
            Self::Numbers => "numbers",
            Self::Texts => "texts",
            Self::File => "file",
            Self::Recording => "recording",
        }
    }
}

impl Value {
    fn kind(&self) -> OptionKind {
        match self {
            Self::Boolean(_) => OptionKind::Boolean,
            Self::Integer(_) => OptionKind::Integer,
            Self::Number(_) => OptionKind::Number,
            Self::Text(_) => OptionKind::Text,
            Self::Integers(_) => OptionKind::Integers,
            Self::Numbers(_) => OptionKind::Numbers,
            Self::Texts(_) => OptionKind::Texts,
            Self::File(_) => OptionKind::File,
        }
    }

    pub fn to_json(&self) -> Json {
        match self {
            Self::Boolean(value) => json!(value),
            Self::Integer(value) => json!(value),
            Self::Number(value) => json!(value),
            Self::Text(value) | Self::File(value) => json!(value),
            Self::Integers(values) => json!(values),
            Self::Numbers(values) => json!(values),
            Self::Texts(values) => json!(values),
        }
    }
}

impl OptionSpec {
    pub(crate) fn check(&self, value: &Value) -> Result<()> {
        let kind = if self.kind == OptionKind::Recording { OptionKind::File } else { self.kind };
        ensure!(value.kind() == kind, "it is {}, not {}", value.kind().name(), self.kind.name());
        let texts = match value {
            Value::Text(text) => std::slice::from_ref(text),
            Value::Texts(texts) => texts,
            _ => &[],
        };
        match texts.iter().find(|text| !self.choices.is_empty() && !self.choices.contains(text)) {
            Some(text) => bail!("\"{text}\" is not one of {}", self.choices.join(", ")),
            None => Ok(()),
        }
    }

    pub(crate) fn parse(&self, text: &str) -> Result<Value> {
        let value = match self.kind {
            OptionKind::Boolean => Value::Boolean(boolean(text.trim())?),
            OptionKind::Integer => Value::Integer(integer(text.trim())?),
            OptionKind::Number => Value::Number(number(text.trim())?),
            OptionKind::Text => Value::Text(text.to_owned()),
            OptionKind::Integers => Value::Integers(parse_integers(text)?),
            OptionKind::Numbers => Value::Numbers(elements(text).map(number).collect::<Result<_>>()?),
            // A JSON list can hold texts that have commas or begin with a space.
            OptionKind::Texts => {
                Value::Texts(serde_json::from_str(text).unwrap_or_else(|_| elements(text).map(str::to_owned).collect()))
            }
            OptionKind::File | OptionKind::Recording => Value::File(text.to_owned()),
        };
        self.check(&value).map(|()| value)
    }

    /// Takes a JSON value of the option's kind, or the command line's text for one.
    pub(crate) fn read_json(&self, json: &Json) -> Result<Value> {
        match (self.kind, json) {
            (_, Json::String(text)) => self.parse(text),
            (OptionKind::Texts, Json::Array(elements)) => {
                let texts: Option<_> = elements.iter().map(|element| element.as_str().map(str::to_owned)).collect();
                let value = Value::Texts(texts.with_context(|| format!("{json} is not a list of strings"))?);
                self.check(&value).map(|()| value)
            }
            (OptionKind::Integers | OptionKind::Numbers, Json::Array(elements)) => {
                self.parse(&elements.iter().map(Json::to_string).collect::<Vec<_>>().join(","))
            }
            (_, Json::Bool(_) | Json::Number(_)) => self.parse(&json.to_string()),
            _ => bail!("{json} is not of the kind {}", self.kind.name()),
        }
    }
}

fn boolean(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => bail!("\"{text}\" is neither true nor false"),
    }
}

fn integer(text: &str) -> Result<i64> {
    // Data frames write a column of integers with gaps as 3.0.
    text.strip_suffix(".0").unwrap_or(text).parse().ok().with_context(|| format!("\"{text}\" is not an integer"))
}

fn number(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .with_context(|| format!("\"{text}\" is not a finite number"))
}

fn elements(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|_| !text.trim().is_empty())
}

/// Integers and inclusive ranges between commas, such as `0-3,7`.
pub fn parse_integers(text: &str) -> Result<Vec<i64>> {
    let mut values = Vec::new();
    for element in elements(text) {
        // A dash in first place is a sign.
        let (first, last) = match element.char_indices().skip(1).find(|&(_, letter)| letter == '-') {
            Some((dash, _)) => (integer(element[..dash].trim())?, integer(element[dash + 1..].trim())?),
            None => (integer(element)?, integer(element)?),
        };
        ensure!(first <= last, "the range {element} runs backwards");
        ensure!(
            last.abs_diff(first) < (MAX_INTEGERS - values.len()) as u64,
            "a list holds at most {MAX_INTEGERS} integers"
        );
        values.extend(first..=last);
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    fn spec(kind: OptionKind) -> OptionSpec {
        let (name, help) = ("x".into(), String::new());
        OptionSpec { name, help, kind, fallback: None, required: false, choices: Vec::new(), per_pass: true }
    }

    #[test]
    fn lists_of_ranges_expand_to_their_members() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..500 {
            let (mut parts, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..random.next_u32() % 5 {
                let (first, more) = (i64::from(random.next_u32() % 40) - 20, i64::from(random.next_u32() % 4));
                parts.push(if more == 0 { first.to_string() } else { format!("{first}-{}", first + more) });
                expected.extend((0..=more).map(|step| first + step));
            }
            let spec = spec(OptionKind::Integers);
            assert_eq!(spec.parse(&parts.join(", ")).unwrap().to_json(), json!(expected), "{parts:?}");
            assert_eq!(spec.read_json(&json!(expected)).unwrap().to_json(), json!(expected));
        }
    }

    #[test]
    fn whatever_parses_survives_json() {
        use OptionKind::*;
        let letters = ['0', '1', '9', '-', '-', ',', ' ', '.', 'e', 'é'];
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut parsed = 0;
        for _ in 0..3000 {
            let text: String =
                (0..random.next_u32() % 6).map(|_| letters[random.next_u32() as usize % letters.len()]).collect();
            for spec in [Boolean, Integer, Number, Text, Integers, Numbers, Texts].map(spec) {
                if let Ok(value) = spec.parse(&text) {
                    assert_eq!(spec.read_json(&value.to_json()).unwrap().to_json(), value.to_json(), "{text}");
                    parsed += 1;
                }
            }
        }
        assert!(parsed > 7000, "{parsed}");
    }

    #[test]
    fn bad_values_are_named() {
        for (kind, text, message) in [
            (OptionKind::Integers, "3-1", "runs backwards"),
            (OptionKind::Integers, "1,,2", "\"\" is not an integer"),
            (OptionKind::Integers, "-9223372036854775808-9223372036854775807", "at most"),
            (OptionKind::Integer, "1.5", "not an integer"),
            (OptionKind::Number, "nan", "not a finite number"),
            (OptionKind::Boolean, "maybe", "neither true nor false"),
        ] {
            let error = spec(kind).parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
