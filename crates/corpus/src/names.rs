//! The names of an item's fields, as people spell them.

use anyhow::{Result, ensure};
use kengine_base::setting::TEXT_FIELD;
use kengine_base::shortened;
use serde_json::{Map, Value as Json};

/// The fields that can hold an item's content. An item has exactly one of them.
pub(crate) const CONTENT: [&str; 4] = ["text", "input_ids", "prompt", "messages"];

const MAX_LISTED: usize = 30;

/// Normalises a field name to lower case, with an underscore for each run of spaces.
pub(crate) fn plain(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").to_lowercase()
}

fn is_content(name: &str, text_field: Option<&str>) -> bool {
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

pub(crate) fn renamed(fields: Map<String, Json>, rename: impl Fn(&str) -> String) -> Result<Map<String, Json>> {
    let mut renamed = Map::new();
    for (name, value) in fields {
        ensure!(renamed.insert(rename(&name), value).is_none(), "two fields have the name {}", rename(&name));
    }
    Ok(renamed)
}

/// Lists an item's columns for an error message, with the paths into those that hold objects.
pub(crate) fn listed(fields: &Map<String, Json>) -> String {
    let names: Vec<String> = paths(fields, 2).iter().take(MAX_LISTED).map(|name| shortened(name, 40)).collect();
    if names.is_empty() { "It is empty".into() } else { format!("It has {}", names.join(", ")) }
}

fn paths(fields: &Map<String, Json>, depth: usize) -> Vec<String> {
    let of_field =
        |(name, value): (&String, &Json)| match value.as_object().filter(|inner| depth > 0 && !inner.is_empty()) {
            Some(inner) => paths(inner, depth - 1).into_iter().map(|path| format!("{name}.{path}")).collect(),
            None => vec![name.clone()],
        };
    fields.iter().filter(|(_, value)| !value.is_null()).take(MAX_LISTED).flat_map(of_field).collect()
}
