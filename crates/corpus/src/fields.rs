//! A record's fields, sorted into an item's id, content, probe options and labels.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::FIELD;
use kengine_base::shortened;
use kengine_host::Probe;
use kengine_store::Correction;
use serde_json::{Map, Value as Json};

use crate::names::{CONTENT, listed};
use crate::remarks::Remarks;
use crate::values::{list, string, whole_number};
use crate::{Purpose, chat, choices};

/// Above this magnitude, a JSON number that was parsed as a float may have lost digits.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

/// The field that splits `input_ids` into a prompt and its continuation.
const PROMPT_LENGTH: &str = "kengine.prompt_length";

/// The field that exempts an item from the chat template, if it is false.
pub(crate) const IS_CHAT: &str = "kengine.chat";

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
    /// A prompt with its `choices`. A `continuation` is stored as a single ending. Choices may lack their answer if they are not scored.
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
    /// Whether a text or a prompt is a user's message.
    pub is_chat: bool,
    /// The variables that the item sets in the chat template.
    pub variables: Map<String, Json>,
    pub labels: Map<String, Json>,
    /// The probe options that the item sets, keyed by `PROBE.KEY` and checked against the probe.
    pub options: Map<String, Json>,
}

impl Fields {
    /// Sorts a record's fields by their role. The caller must have removed the null ones.
    pub fn sort(
        mut fields: Map<String, Json>,
        purpose: Purpose,
        chat: bool,
        probes: &mut [Probe],
        remarks: &mut Remarks,
    ) -> Result<Self> {
        let id = fields.shift_remove("id").map(check_id).transpose()?;
        let is_chat = fields.shift_remove(IS_CHAT) != Some(false.into()) && chat;
        let content = take_content(&mut fields, purpose, remarks)?;
        let has_template = is_chat || matches!(content, Content::Messages(_));
        let variables = if has_template { chat::take_variables(&mut fields, remarks)? } else { Map::new() };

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
                remarks.note(format!("the field {name} is only a label, because this run has no probe named {owner}"));
            }
            labels.insert(name, value);
        }
        Ok(Self { id, content, is_chat, variables, labels, options })
    }
}

fn check_id(id: Json) -> Result<Json> {
    ensure!(id.is_string() || id.is_number(), "id must be a string or a number");
    let is_rounded = id.is_f64() && id.as_f64().is_some_and(|number| number.abs() > EXACT_FLOATS);
    ensure!(!is_rounded, "id is too large a number to keep exactly: write it as a string");
    Ok(id)
}

fn take_content(fields: &mut Map<String, Json>, purpose: Purpose, remarks: &mut Remarks) -> Result<Content> {
    let present: Vec<&str> = CONTENT.into_iter().filter(|name| fields.contains_key(*name)).collect();
    let name = match present[..] {
        [name] => name,
        [] => bail!(
            "the item has none of the fields {}. {}. Give each its role with {FIELD}, as in {}",
            CONTENT.join(", "),
            listed(fields),
            example(fields)
        ),
        [first, second, ..] => bail!("the item has both {first} and {second}: keep one, or name it with {FIELD}"),
    };
    let value = fields.shift_remove(name).unwrap_or_default();
    if name == "prompt" {
        return with_prompt(string(value, name)?, fields, purpose, remarks);
    }
    ensure!(!fields.contains_key("continuation"), "continuation goes with prompt, not with {name}");
    ensure!(
        !(fields.contains_key("choices") && fields.contains_key("answer")),
        "choices go with prompt, not with {name}"
    );
    let is_texts =
        |value: &Json| value.as_array().is_some_and(|list| list.len() > 1 && list.iter().all(Json::is_string));
    if name == "text" && purpose == Purpose::Score {
        let mut names = ["choices", "label_choices", "endings", "options"].into_iter();
        let named =
            names.find(|name| fields.get(*name).is_some_and(is_texts)).map(|name| name.trim_start_matches("label_"));
        remarks.notes.extend(named.map(|name| {
            format!(
                "warning: only the text is scored, and {name} is a label. To score them, give {FIELD} prompt=COLUMN \
                 and {FIELD} choices={name}"
            )
        }));
    }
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
        _ => Content::Messages(chat::messages(value)?),
    })
}

/// Spells the setting for one of the item's own columns, for an error message.
fn example(fields: &Map<String, Json>) -> String {
    let is_conversation = |value: &Json| value[0].get("role").or(value[0].get("from")).is_some();
    let conversation = fields.iter().find(|(_, value)| is_conversation(value)).map(|(name, _)| ("messages", name));
    let is_text = |value: &Json| value.as_str().is_some_and(|text| text.contains(' '));
    let texts: Vec<&String> = fields.iter().filter(|(_, value)| is_text(value)).map(|(name, _)| name).collect();
    // Of several texts the first may be only a part of the prompt, as HellaSwag's `ctx_a` is.
    let text = texts.iter().find(|name| texts.len() == 1 || **name == "question").map(|&name| ("prompt", name));
    let unknown = (if texts.is_empty() { "text" } else { "prompt" }, "COLUMN".into());
    let (role, column) = conversation.or(text).map_or(unknown, |(role, name)| (role, shortened(name, 40)));
    format!("{FIELD} {role}={column}")
}

fn with_prompt(
    prompt: String,
    fields: &mut Map<String, Json>,
    purpose: Purpose,
    remarks: &mut Remarks,
) -> Result<Content> {
    match (fields.shift_remove("continuation"), fields.shift_remove("choices")) {
        (None, None) => Ok(Content::Text { text: prompt, is_prompt: true }),
        (Some(ending), None) => {
            Ok(Content::Endings { prompt, endings: vec![string(ending, "continuation")?], answer: None })
        }
        (None, Some(choices)) => {
            ensure!(
                !choices.is_object(),
                "choices must be a list, not an object: name the list by its path, as in {FIELD} choices=choices.text"
            );
            let endings: Vec<_> = list(choices, "choices")?
                .into_iter()
                .map(|choice| string(choice, "a choice"))
                .collect::<Result<_>>()?;
            let (answer, labels) = (fields.shift_remove("answer"), fields.shift_remove("choice_labels"));
            remarks.correct_if(labels.is_some(), Correction::ChoiceLabels);
            let right = choices::right_choice(answer.filter(|answer| answer != ""), labels, endings.len());
            // A test split has no answer, or one such as -1, and can still be continued.
            let answer = if purpose == Purpose::Score { Some(right?) } else { right.ok() };
            Ok(Content::Endings { prompt, endings, answer })
        }
        (Some(_), Some(_)) => bail!("the item has both continuation and choices: keep one"),
    }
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
            let Ok(fields) = Fields::sort(settled, Purpose::Score, false, &mut [], &mut Remarks::default()) else {
                continue;
            };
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
