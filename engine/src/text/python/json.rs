//! transformers' `tojson` filter, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, Value};

use super::{as_float, float, invalid};

/// The filter's parameters, in the order in which they may be given without their names.
const PARAMETERS: [&str; 4] = ["ensure_ascii", "indent", "separators", "sort_keys"];

/// These limits keep a template from using up the stack or the memory.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: i64 = 1024;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub(super) fn dumps(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let [ensure_ascii, indent, separators, sort_keys] = std::array::from_fn(|place| {
        let given = named.get::<Option<Value>>(PARAMETERS[place]).ok().flatten();
        given.or_else(|| positional.get(place).cloned()).filter(|argument| !argument.is_none())
    });
    named.assert_all_used()?;
    let indent = indent.map(|indent| match indent.as_i64() {
        Some(spaces) => " ".repeat(spaces.clamp(0, MAX_INDENT) as usize),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match separators {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let [ensure_ascii, sort_keys] = [ensure_ascii, sort_keys].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    Style { ensure_ascii, indent, item_separator, key_separator, sort_keys }.write(value, 0)
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("tojson was given a value that is nested too deeply"));
        }
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            kind if kind == ValueKind::Number || as_float(value).is_some() => as_float(value)
                .map_or_else(|| value.to_string(), float)
                .replace("inf", "Infinity")
                .replace("nan", "NaN"),
            ValueKind::String => self.quoted(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let elements = value.try_iter()?.map(|element| self.write(&element, depth + 1));
                format!("[{}]", self.laid_out(elements.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: Value| {
                    let name = key.as_str().map_or_else(|| self.write(&key, depth), |name| Ok(name.to_owned()))?;
                    Ok(self.quoted(&name) + &self.key_separator + &self.write(&value.get_item(&key)?, depth + 1)?)
                };
                format!("{{{}}}", self.laid_out(keys.into_iter().map(entry).collect::<Result<_, Error>>()?, depth))
            }
            kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        })
    }

    fn laid_out(&self, elements: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !elements.is_empty()) else {
            return elements.join(&self.item_separator);
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", elements.join(&format!("{}{inner}", self.item_separator)))
    }

    fn quoted(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escaped = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        json.encode_utf16().map(escaped).collect()
    }
}
