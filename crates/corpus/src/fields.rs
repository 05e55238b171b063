//! A record's fields, sorted into an item's id, content, probe options and labels.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::TEXT_FIELD;
use kengine_host::Probe;
use serde_json::{Map, Value as Json};

use crate::names::{CONTENT, listed};

/// Above this magnitude, a JSON number that was parsed as a float may have lost digits.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

/// The field that splits `input_ids` into a prompt and its continuation.
const PROMPT_LENGTH: &str = "kengine.prompt_length";

#[derive(Debug, PartialEq)]
pub(crate) enum Content {
    /// A `text` field, or a `prompt` with no continuation or choices.
    Text {
        text: String,
        is_prompt: bool,
    },
    Tokens {
        ids: Vec<u64>,
        prompt_length: Option<usize>,
    },
    /// A prompt with its `choices`. A `continuation` is stored as a single ending with no answer.
    Endings {
        prompt: String,
        endings: Vec<String>,
        answer: Option<usize>,
    },
    Messages(Vec<Json>),
}

#[derive(Debug)]
pub(crate) struct Fields {
    pub id: Option<Json>,
    pub content: Content,
    pub labels: Map<String, Json>,
    /// The probe options that the item sets, keyed by `PROBE.KEY` and checked against the probe.
    pub options: Map<String, Json>,
}

impl Fields {
    /// Sorts a record's fields by their role. The caller must have removed the null ones.
    pub fn sort(mut fields: Map<String, Json>, probes: &mut [Probe], notes: &mut BTreeSet<String>) -> Result<Self> {
        let id = fields.shift_remove("id").map(check_id).transpose()?;
        let content = take_content(&mut fields)?;

        let (mut labels, mut options) = (Map::new(), Map::new());
        for (name, value) in fields {
            if let Some((owner, key)) = name.split_once('.') {
                ensure!(owner != "kengine", "the field {name} is reserved");
                if let Some(probe) = probes.iter_mut().find(|probe| probe.name() == owner) {
                    probe.pass_option(key, &value).with_context(|| format!("the field {name}"))?;
                    probe.let_vary(key);
                    options.insert(name, value);
                    continue;
                }
                notes.insert(format!("the field {name} is only a label, because this run has no probe named {owner}"));
            }
            labels.insert(name, value);
        }
        Ok(Self { id, content, labels, options })
    }
}

fn check_id(id: Json) -> Result<Json> {
    ensure!(id.is_string() || id.is_number(), "id must be a string or a number");
    let is_rounded = id.is_f64() && id.as_f64().is_some_and(|number| number.abs() > EXACT_FLOATS);
    ensure!(!is_rounded, "id is too large a number to keep exactly: write it as a string");
    Ok(id)
}

fn take_content(fields: &mut Map<String, Json>) -> Result<Content> {
    let present: Vec<&str> = CONTENT.into_iter().filter(|name| fields.contains_key(*name)).collect();
    let name = match present[..] {
        [name] => name,
        [] => bail!(
            "the item has none of the fields {} ({TEXT_FIELD} names another). {}",
            CONTENT.join(", "),
            listed(fields)
        ),
        [first, second, ..] => bail!("the item has both {first} and {second}: keep one, or name it with {TEXT_FIELD}"),
    };
    let value = fields.shift_remove(name).unwrap_or_default();
    if name == "prompt" {
        return with_prompt(string(value, name)?, fields);
    }
    ensure!(!fields.contains_key("continuation"), "continuation goes with prompt, not with {name}");
    ensure!(
        !(fields.contains_key("choices") && fields.contains_key("answer")),
        "choices go with prompt, not with {name}"
    );
    Ok(match name {
        "text" => Content::Text { text: string(value, name)?, is_prompt: false },
        "input_ids" => {
            let id =
                |id: &Json| whole_number(id).with_context(|| format!("input_ids holds {id}, which is no token id"));
            let ids: Vec<u64> = list(value, name)?.iter().map(id).collect::<Result<_>>()?;
            let mask = fields.get("attention_mask").and_then(Json::as_array);
            let is_padded =
                mask.is_some_and(|mask| mask.iter().any(|seen| whole_number(seen) == Some(0) || *seen == false));
            ensure!(!is_padded, "attention_mask marks padding, which would be read as text: remove it from input_ids");
            let within = |length: Json| {
                let fitting = whole_number(&length).filter(|length| (1..ids.len() as u64).contains(length));
                fitting.with_context(|| format!("{PROMPT_LENGTH} is {length}, but must leave a token on each side"))
            };
            let prompt_length = fields.shift_remove(PROMPT_LENGTH).map(within).transpose()?;
            Content::Tokens { ids, prompt_length: prompt_length.map(|length| length as usize) }
        }
        _ => Content::Messages(list(value, name)?.into_iter().map(check_message).collect::<Result<_>>()?),
    })
}

fn with_prompt(prompt: String, fields: &mut Map<String, Json>) -> Result<Content> {
    match (fields.shift_remove("continuation"), fields.shift_remove("choices")) {
        (None, None) => Ok(Content::Text { text: prompt, is_prompt: true }),
        (Some(ending), None) => {
            Ok(Content::Endings { prompt, endings: vec![string(ending, "continuation")?], answer: None })
        }
        (None, Some(choices)) => {
            let endings: Vec<_> = list(choices, "choices")?
                .into_iter()
                .map(|choice| string(choice, "a choice"))
                .collect::<Result<_>>()?;
            let answer =
                fields.shift_remove("answer").context("choices need an answer, which is the right one's index")?;
            let index = whole_number(&answer).filter(|&index| index < endings.len() as u64);
            let index = index
                .with_context(|| format!("answer is {answer}, but must be an index from 0 to {}", endings.len() - 1))?;
            Ok(Content::Endings { prompt, endings, answer: Some(index as usize) })
        }
        (Some(_), Some(_)) => bail!("the item has both continuation and choices: keep one"),
    }
}

/// Checks that a chat message has a role and a content. A template would silently print nothing for a missing field,
/// and Python's notation for a list.
fn check_message(mut message: Json) -> Result<Json> {
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    let has_content =
        message["content"].is_string() || (message["content"].is_null() && message["tool_calls"].is_array());
    ensure!(message["role"].is_string() && has_content, "each of messages needs a role and a content, both strings");
    Ok(message)
}

fn string(value: Json, what: &str) -> Result<String> {
    let Json::String(text) = value else { bail!("{what} must be a string") };
    Ok(text)
}

fn list(value: Json, what: &str) -> Result<Vec<Json>> {
    let Json::Array(elements) = value else { bail!("{what} must be a list") };
    ensure!(!elements.is_empty(), "{what} is empty");
    Ok(elements)
}

/// Reads a non-negative integer. `3.0` counts, because data frames write an integer column with gaps as floats.
fn whole_number(value: &Json) -> Option<u64> {
    value
        .as_u64()
        .or_else(|| value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64))
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};
    use serde_json::json;

    use super::*;

    /// Whatever the fields hold, an item is refused or keeps each of them in exactly one place.
    #[test]
    fn no_field_is_lost() {
        let names =
            ["id", "text", "input_ids", "prompt", "messages", "continuation", "choices", "answer", "domain", "a.b"];
        let message = json!([{"role": "user", "content": "a"}]);
        let values = [
            json!("a"),
            json!("b"),
            json!(0),
            json!(-1.5),
            json!([1, 2.0]),
            json!(["a"]),
            json!([]),
            json!({}),
            Json::Null,
            message,
        ];
        let mut random = ChaCha8Rng::seed_from_u64(4);
        let mut accepted = 0;
        for _ in 0..30_000 {
            let mut below = |limit: usize| random.next_u32() as usize % limit;
            let object: Map<String, Json> =
                (0..1 + below(4)).map(|_| (names[below(10)].into(), values[below(10)].clone())).collect();
            let settled = crate::names::settle(object.clone(), None).unwrap();
            let Ok(fields) = Fields::sort(settled, &mut [], &mut BTreeSet::new()) else { continue };
            let in_content = match fields.content {
                Content::Endings { answer, .. } => 2 + answer.iter().count(),
                _ => 1,
            };
            let given = object.values().filter(|value| !value.is_null()).count();
            assert_eq!(in_content + fields.labels.len() + fields.id.iter().count(), given, "{object:?}");
            assert!(fields.labels.iter().all(|(name, value)| object[name] == *value));
            accepted += 1;
        }
        assert!(accepted > 1000, "{accepted}");
    }
}
