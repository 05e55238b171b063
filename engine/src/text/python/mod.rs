//! Chat templates are written for Jinja2 and Python. This module closes the gaps that minijinja leaves.

mod json;

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::{Captures, Regex};
use serde_json::Value as Json;

/// The characters that Python's `repr` escapes.
static UNPRINTABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}--\x20]").expect("the pattern is valid"));

/// A float that Python writes with an exponent. As a number of minijinja's, `~` would write it out in full.
#[derive(Debug)]
struct Exponential(f64);

impl Object for Exponential {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&float(self.0))
    }
}

/// Converts a template's input.
pub(super) fn value(json: &Json) -> Value {
    match (json, json.as_f64()) {
        (Json::Array(elements), _) => elements.iter().map(value).collect::<Vec<_>>().into(),
        (Json::Object(fields), _) => {
            Value::from_pairs(fields.iter().map(|(name, field)| (name.as_str(), value(field))))
        }
        (_, Some(number)) if json.is_f64() && float(number).contains('e') => Value::from_object(Exponential(number)),
        _ => Serde(json).into(),
    }
}

pub(super) fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

pub(super) fn imitate(environment: &mut Environment) {
    use ValueKind::{Bool, Map, Number, Seq, String, Undefined};
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&text(value))?));
    environment.add_filter("string", text);
    environment.add_filter("tojson", json::dumps);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| matches!(value.kind(), Seq | Map | String | Undefined));
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool) || as_float(value).is_some());
    environment.add_test("float", |value: &Value| as_float(value).is_some());
}

fn as_float(value: &Value) -> Option<f64> {
    match value.downcast_object_ref() {
        Some(&Exponential(number)) => Some(number),
        None => (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?,
    }
}

/// Python's `str`. A list or a dict shows the `repr` of its strings, in which minijinja escapes only control codes.
fn text(value: &Value) -> String {
    let escape = |found: &Captures| match found[0].chars().next().map_or(0, u32::from) {
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x1_0000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    match value.kind() {
        ValueKind::Seq | ValueKind::Map => UNPRINTABLE.replace_all(&value.to_string(), escape).into(),
        _ => as_float(value).map_or_else(|| value.to_string(), float),
    }
}

/// Writes a float as Python does. Rust turns to an exponent at the same sizes, but gives it no sign or second digit.
fn float(number: f64) -> String {
    let shortest = format!("{number:?}").to_lowercase();
    match shortest.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => shortest,
    }
}
