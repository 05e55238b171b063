//! The names of an item's fields, as people spell them.

use anyhow::{Result, ensure};
use kengine_base::setting::TEXT_FIELD;
use serde_json::{Map, Value as Json};

/// The fields that can hold an item's content. An item has exactly one of them.
pub(crate) const CONTENT: [&str; 4] = ["text", "input_ids", "prompt", "messages"];

/// Normalises a field name to lower case, with an underscore for each run of spaces.
pub(crate) fn plain(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").to_lowercase()
}

/// Whether a column of this name holds the content.
pub(crate) fn is_content(name: &str, text_field: Option<&str>) -> bool {
    text_field.map_or_else(|| CONTENT.contains(&&plain(name)[..]), |field| plain(field) == plain(name))
}

/// Renames the field that holds the content to its standard name. If that field is spelt in another case or with
/// spaces, all the item's field names are normalised first.
pub(crate) fn settle(mut fields: Map<String, Json>, text_field: Option<&str>) -> Result<Map<String, Json>> {
    // Data frames write a null wherever a row lacks a column.
    fields.retain(|_, value| !value.is_null());
    let is_exact =
        text_field.map_or(&CONTENT[..], |_| &[]).iter().chain(&text_field).any(|name| fields.contains_key(*name));
    if !is_exact && fields.keys().any(|name| is_content(name, text_field)) {
        fields = renamed(fields, plain)?;
    }
    let Some(field) = text_field else { return Ok(fields) };
    let own = if is_exact { field.to_owned() } else { plain(field) };
    ensure!(fields.contains_key(&own), "the item has no {field}, which {TEXT_FIELD} names. {}", listed(&fields));
    let has_endings = ["continuation", "choices"].iter().any(|name| *name != own && fields.contains_key(*name));
    renamed(fields, |name| match name {
        "input_ids" | "messages" if name == own => name.into(),
        _ if name == own => if has_endings { "prompt" } else { "text" }.into(),
        _ if CONTENT.contains(&name) => format!("label_{name}"),
        _ => name.into(),
    })
}

fn renamed(fields: Map<String, Json>, rename: impl Fn(&str) -> String) -> Result<Map<String, Json>> {
    let mut renamed = Map::new();
    for (name, value) in fields {
        ensure!(renamed.insert(rename(&name), value).is_none(), "two fields have the name {}", rename(&name));
    }
    Ok(renamed)
}

/// Lists an item's field names for an error message.
pub(crate) fn listed(fields: &Map<String, Json>) -> String {
    let names: Vec<String> = fields.keys().take(12).map(|name| name.chars().take(40).collect()).collect();
    if names.is_empty() { "It is empty".into() } else { format!("It has {}", names.join(", ")) }
}
