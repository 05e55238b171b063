//! JSON as kengine writes it. JSON has no NaN or infinity, and null means "not measured", so those values are strings.

use std::path::Path;

use anyhow::{Context, Result, bail};
use ciborium::Value;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::plain_file;

pub(crate) fn number_json(value: f64) -> Json {
    match value {
        f64::INFINITY => json!("Infinity"),
        f64::NEG_INFINITY => json!("-Infinity"),
        _ if value.is_nan() => json!("NaN"),
        _ => json!(value),
    }
}

/// Converts a result to JSON; all results go through this function. serde_json by itself would turn NaN and infinity
/// into null, so the value passes through CBOR's value type, which keeps them.
pub fn to_json(value: &impl Serialize) -> Result<Json> {
    fn convert(value: Value) -> Result<Json> {
        Ok(match value {
            Value::Null => Json::Null,
            Value::Bool(value) => value.into(),
            Value::Integer(value) => serde_json::to_value(i128::from(value))?,
            Value::Float(value) => number_json(value),
            Value::Text(text) => text.into(),
            Value::Array(values) => values.into_iter().map(convert).collect::<Result<_>>()?,
            Value::Map(entries) => {
                let entry = |(key, value)| Ok((label_text(&convert(key)?), convert(value)?));
                Json::Object(entries.into_iter().map(entry).collect::<Result<_>>()?)
            }
            other => bail!("{other:?} cannot be written as JSON"),
        })
    }
    convert(Value::serialized(value)?)
}

/// A float that [`to_json`] wrote, which may be NaN or infinite.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Json")]
pub struct Figure(pub f64);

impl TryFrom<Json> for Figure {
    type Error = String;

    fn try_from(value: Json) -> Result<Self, String> {
        let spelt = || [f64::INFINITY, f64::NEG_INFINITY, f64::NAN].into_iter().find(|&one| number_json(one) == value);
        value.as_f64().or_else(spelt).map(Self).ok_or_else(|| format!("{value} is no number"))
    }
}

/// Returns a string as it is, and any other value as JSON text.
pub fn label_text(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Reads a JSON file of a run folder, skipping the byte-order mark that an editor may have added.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let text = std::io::read_to_string(plain_file(path)?)?;
        anyhow::Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn only_what_was_not_measured_is_null() {
        let figures = [Some(f64::NAN), Some(f64::INFINITY), Some(f64::NEG_INFINITY), Some(0.1), Some(2.0), None];
        let written = to_json(&BTreeMap::from([(7, (figures, u64::MAX, -1))])).unwrap();
        assert_eq!(written, json!({"7": [["NaN", "Infinity", "-Infinity", 0.1, 2.0, null], u64::MAX, -1]}));
        let read = Vec::<Option<Figure>>::deserialize(&written["7"][0]).unwrap();
        assert_eq!(
            format!("{:?}", Vec::from_iter(read.iter().map(|read| read.map(|read| read.0)))),
            format!("{figures:?}")
        );
    }
}
