//! Gives the columns that the user names the standard names of their roles.

use anyhow::{Result, bail, ensure};
use kengine_base::setting::{FIELD, TEXT_FIELD};
use kengine_store::plan::{Field, Reading, Role};
use serde_json::{Map, Value as Json};

use crate::Purpose;
use crate::names::{self, CONTENT, listed, plain};
use crate::values::unquoted;

/// The columns that the user names for one source.
#[derive(Clone, Default)]
pub(crate) struct Mapping<'a> {
    pub fields: Vec<&'a Field>,
    pub text_field: Option<&'a str>,
    /// Whether the job has other sources, for which some of these columns may be meant.
    pub is_shared: bool,
    /// Whether the items have the parts that activation patching needs.
    pub is_patching: bool,
}

fn is_content(role: Role) -> bool {
    CONTENT.contains(&role.name())
}

fn follows_prompt(role: Role) -> bool {
    matches!(role, Role::Continuation | Role::Choices | Role::ChoiceLabels | Role::Answer)
}

impl<'a> Mapping<'a> {
    pub fn new(reading: &'a Reading, label: Option<&String>, purpose: Purpose) -> Self {
        // The fields for this very source come first, so that they win over those for any source.
        let own = reading.fields.iter().filter(|field| label.is_some() && field.source.as_ref() == label);
        let fields = own.chain(reading.fields.iter().filter(|field| field.source.is_none())).collect();
        Self {
            fields,
            text_field: reading.text_field.as_deref(),
            is_shared: label.is_some(),
            is_patching: purpose == Purpose::Patch,
        }
    }

    /// The names that the column with a table's content may have.
    pub fn content_columns(&self) -> Vec<&'a str> {
        let named = self.fields.iter().filter(|field| is_content(field.role)).map(|field| field.column.as_str());
        let mut columns: Vec<&str> = named.chain(self.text_field).collect();
        if columns.is_empty() || self.is_shared {
            columns.extend(CONTENT);
        }
        columns
    }

    /// Whether a table's column of this name holds the content, or the object that a path to it begins in.
    pub fn is_content(&self, name: &str) -> bool {
        let name = plain(name);
        let is_named =
            |path: &&str| plain(path).strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        !name.is_empty() && self.content_columns().iter().any(is_named)
    }

    /// Whether a table's column of this name has a role, either by that name or by the user's word.
    fn has_role(&self, name: &str, role: Role) -> bool {
        name == role.name() || self.fields.iter().any(|field| field.role == role && plain(&field.column) == name)
    }

    /// Whether a table's column of this name holds text beside the prompt, in which a leading space counts.
    pub fn is_verbatim(&self, name: &str) -> bool {
        let roles: &[Role] =
            if self.is_patching { &[Role::Donor, Role::Target, Role::Contrast] } else { &[Role::Continuation] };
        roles.iter().any(|&role| self.has_role(name, role))
    }

    /// Keeps the columns that a source's first item has. They then hold for all its items, so that no item is silently
    /// read in another way.
    pub fn fitted(&self, first: &Map<String, Json>) -> Result<Self> {
        let mut fields = Vec::<&Field>::new();
        for &field in &self.fields {
            if column(first, &field.column).is_none() {
                ensure!(self.is_shared && field.source.is_none(), missing(field, first));
            } else if let Some(earlier) = fields.iter().find(|earlier| earlier.role == field.role) {
                ensure!(earlier.source != field.source, "{FIELD} {earlier} and {FIELD} {field} both fit the item");
            } else {
                fields.push(field);
            }
        }
        // A continuation that is named for any source is meant for those that have no choices.
        let has_choices = fields.iter().any(|field| field.role == Role::Choices)
            || column(first, "choices").is_some_and(|choices| !choices.is_null());
        fields.retain(|field| {
            !(self.is_shared && has_choices && field.source.is_none() && field.role == Role::Continuation)
        });
        let text_field = self.text_field.filter(|name| !self.is_shared || column(first, name).is_some());
        let has = |role: Role| fields.iter().any(|field| field.role == role);
        let has_prompt = has(Role::Prompt)
            || text_field.is_some()
            || (!has(Role::Text) && !has(Role::Messages) && column(first, "prompt").is_some());
        if let Some(field) = fields.iter().find(|field| follows_prompt(field.role) && !has_prompt) {
            ensure!(
                self.is_shared && field.source.is_none(),
                "{FIELD} {field} needs {FIELD} prompt=COLUMN. {}",
                listed(first)
            );
            fields.retain(|field| !follows_prompt(field.role));
        }
        if let Some((field, name)) = fields.iter().find(|field| is_content(field.role)).zip(text_field) {
            bail!("{FIELD} {field} and {TEXT_FIELD} {name} both name the item's text");
        }
        Ok(Self { fields, text_field, ..*self })
    }

    /// Renames an item's fields, and drops the null ones. A field whose name another now has becomes a label.
    pub fn apply(&self, mut item: Map<String, Json>) -> Result<Map<String, Json>> {
        let mut taken = Map::new();
        for field in &self.fields {
            let value = column(&item, &field.column).unwrap_or_default();
            let is_optional =
                matches!(field.role, Role::Id | Role::Answer | Role::Tools | Role::Documents | Role::Positions);
            ensure!(is_optional || !value.is_null(), missing(field, &item));
            taken.insert(field.role.name().into(), value);
        }
        self.fields.iter().for_each(|field| remove(&mut item, &field.column));
        let has = |name: &str| taken.contains_key(name);
        let is_displaced = |name: &str| match name {
            _ if CONTENT.contains(&name) => CONTENT.into_iter().any(has),
            "continuation" | "choices" => ["continuation", "choices", "text", "messages"].into_iter().any(has),
            _ => has(name),
        };
        let mut item =
            names::renamed(item, |name| if is_displaced(name) { format!("label_{name}") } else { name.into() })?;
        item.extend(taken);
        names::settle(item, self.text_field)
    }
}

fn missing(field: &Field, item: &Map<String, Json>) -> String {
    format!("the item has no {}, which {FIELD} {field} names. {}", field.column, listed(item))
}

/// Splits a path into the name of a field and the rest. A name that itself has dots is tried first.
fn first_step<'p>(fields: &Map<String, Json>, path: &'p str) -> Option<(String, Option<&'p str>)> {
    let splits = path.rmatch_indices('.').map(|(at, _)| (&path[..at], Some(&path[at + 1..])));
    [(path, None)].into_iter().chain(splits).find_map(|(step, rest)| {
        let exact = fields.get_key_value(step).map(|(name, _)| name);
        Some((exact.or_else(|| fields.keys().find(|name| plain(name) == plain(step)))?.clone(), rest))
    })
}

/// Returns the value at a dotted path, which may be null.
fn column(fields: &Map<String, Json>, path: &str) -> Option<Json> {
    let (name, rest) = first_step(fields, path)?;
    below(&fields[&name], rest)
}

/// In a list, a number takes that element, and a name takes that field of every element.
fn below(value: &Json, path: Option<&str>) -> Option<Json> {
    let Some(path) = path else { return Some(value.clone()) };
    let (step, rest) = path.split_once('.').map_or((path, None), |(step, rest)| (step, Some(rest)));
    match (value, step.parse::<usize>()) {
        (Json::Object(fields), _) => column(fields, path),
        (Json::Array(elements), Ok(index)) => below(elements.get(index)?, rest),
        (Json::Array(elements), Err(_)) => elements.iter().map(|element| below(element, Some(path))).collect(),
        (Json::String(_), _) => below(&unquoted(value.clone()).ok().filter(|parsed| !parsed.is_string())?, Some(path)),
        (Json::Null, _) => Some(Json::Null),
        _ => None,
    }
}

/// Removes the value at a path, and any field that is then hollow. What else the field holds stays, as a label.
fn remove(fields: &mut Map<String, Json>, path: &str) {
    let Some((name, rest)) = first_step(fields, path) else { return };
    if rest.is_none_or(|rest| is_hollow_without(&mut fields[&name], rest)) {
        fields.shift_remove(&name);
    }
}

fn is_hollow_without(value: &mut Json, path: &str) -> bool {
    if let Ok(parsed) = unquoted(value.clone()) {
        *value = parsed;
    }
    match value {
        Json::Object(fields) => {
            remove(fields, path);
            fields.is_empty()
        }
        Json::Array(elements) => {
            elements.retain_mut(|element| !is_hollow_without(element, path));
            elements.is_empty()
        }
        _ => false,
    }
}
