//! Conversations as data sets store them, brought into the form that chat templates take.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::shortened;
use kengine_store::Correction;
use serde_json::{Map, Value as Json};

use crate::remarks::Remarks;
use crate::values::{list, unquoted};

const KWARGS: &str = "chat_template_kwargs";

/// The fields that reach the chat template.
const FIELDS: [&str; 4] = ["messages", "tools", "documents", KWARGS];

/// These arguments of transformers' `apply_chat_template` are no variables of the template, or are set by the job.
const RESERVED: [&str; 4] = ["messages", "add_generation_prompt", "continue_final_message", "chat_template"];

/// Drops the nulls in a Parquet row's conversation. Arrow gives each struct of a column the keys of all the others,
/// and a template would print them. In JSON a null is the author's own, such as a parameter's default, and stays.
pub(crate) fn drop_padding(fields: &mut Map<String, Json>) {
    fn drop_nulls(value: &mut Json) {
        match value {
            Json::Array(elements) => elements.iter_mut().for_each(drop_nulls),
            Json::Object(fields) => {
                fields.retain(|_, value| !value.is_null());
                fields.values_mut().for_each(drop_nulls);
            }
            _ => {}
        }
    }
    fields.iter_mut().filter(|(name, _)| FIELDS.contains(&name.as_str())).for_each(|(_, value)| drop_nulls(value));
}

pub(crate) fn messages(value: Json) -> Result<Vec<Json>> {
    let numbered = |(index, value): (usize, Json)| message(value).with_context(|| format!("message {index}"));
    list(value, "messages")?.into_iter().enumerate().map(numbered).collect()
}

/// Checks that a message has a role and a content. A template would silently print nothing for a missing field, and
/// Python's notation for a list.
fn message(value: Json) -> Result<Json> {
    const NEEDS: &str = "each of messages needs a role and a content, both strings";
    let Json::Object(mut fields) = unquoted(value)? else { bail!(NEEDS) };
    fields.retain(|_, value| !value.is_null());
    if !fields.contains_key("role")
        && let Some(speaker) = fields.shift_remove("from")
    {
        fields.insert("role".into(), share_gpt_role(&speaker)?.into());
    }
    if !fields.contains_key("content")
        && let Some(content) = fields.shift_remove("value")
    {
        fields.insert("content".into(), content);
    }
    let mut message = Json::Object(fields);
    // A tool's result may be any JSON, which its template writes out.
    let is_result = message["role"] == "tool";
    if let Some(parts) = message["content"].as_array() {
        match parts.iter().map(text_of_part).collect::<Result<String>>() {
            Ok(text) if !is_result || parts.iter().any(Json::is_object) => message["content"] = text.into(),
            Err(error) if !is_result => return Err(error),
            _ => {}
        }
    }
    let has_content = match &message["content"] {
        Json::Null => message["tool_calls"].is_array(),
        content => content.is_string() || is_result,
    };
    ensure!(message["role"].is_string() && has_content, NEEDS);
    Ok(message)
}

/// An unknown speaker is refused, because many templates drop a message whose role they do not know.
fn share_gpt_role(speaker: &Json) -> Result<&'static str> {
    Ok(match speaker.as_str().unwrap_or_default().to_lowercase().as_str() {
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "bing" | "bard" | "model" | "assistant" => "assistant",
        "observation" | "tool" => "tool",
        "system" => "system",
        _ => bail!("it is from {}, which is not human, gpt, system or tool", shortened(&speaker.to_string(), 40)),
    })
}

fn text_of_part(part: &Json) -> Result<&str> {
    let kind = part["type"].as_str().unwrap_or("text");
    let text = part.get("text").unwrap_or(part).as_str().filter(|_| kind.ends_with("text"));
    text.with_context(|| format!("its content has a part that is no text: {}", shortened(&part.to_string(), 60)))
}

/// Takes the template's variables out of an item's fields.
pub(crate) fn take_variables(fields: &mut Map<String, Json>, remarks: &mut Remarks) -> Result<Map<String, Json>> {
    let mut variables = Map::new();
    for name in [KWARGS, "tools", "documents"] {
        let Some(stored) = fields.get(name) else { continue };
        match unquoted(stored.clone()).context(name)? {
            Json::String(text) if text.trim().is_empty() => {}
            Json::Object(kwargs) if name == KWARGS => variables.extend(kwargs),
            Json::Object(_) => bail!("{name} must be a list"),
            value => {
                let Some(objects) = objects(value).filter(|_| name != KWARGS) else {
                    let form = if name == KWARGS { "an object" } else { "a list of objects" };
                    remarks.note(format!(
                        "warning: the field {name} is not {form}, so it is only a label, which the chat template does \
                         not see"
                    ));
                    continue;
                };
                variables.insert(name.into(), objects);
            }
        }
        fields.shift_remove(name);
        remarks.corrections.insert(Correction::ChatFields);
    }
    Ok(variables)
}

fn objects(value: Json) -> Option<Json> {
    let Json::Array(elements) = value else { return None };
    elements.into_iter().map(|element| unquoted(element).ok().filter(Json::is_object)).collect()
}

pub(crate) fn check_variables(variables: &Map<String, Json>) -> Result<()> {
    match RESERVED.iter().find(|name| variables.contains_key(**name)) {
        Some(name) => bail!("{name} cannot be given as a variable of the chat template"),
        None => Ok(()),
    }
}
