//! A checkpoint's chat template, rendered as transformers renders it but on a fixed date.

use anyhow::{Context, Result, anyhow};
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;

use minijinja::{Environment, Template, Value};
use serde_json::{Map, Value as Json, json};

use super::python::{self, invalid};
use super::special_tokens::SpecialTokens;

const DEFAULT: &str = "chat template";
const TOOL_USE: &str = "tool_use chat template";

/// The most template instructions that one conversation may run. The limit stops a template that would loop for ever.
const FUEL: u64 = 200_000_000;

/// The names under which data sets store a message's reasoning. The first one that is present counts.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(super) struct Sources {
    pub default: Option<String>,
    /// The template for conversations that have tools, if the checkpoint has a separate one.
    pub tool_use: Option<String>,
}

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub(super) fn new(Sources { default, tool_use }: &Sources, tokens: &SpecialTokens, today: Date) -> Result<Self> {
        let mut environment = environment(today)?;
        for (name, token) in &tokens.named {
            environment.add_global(name.clone(), token.content.clone());
        }
        for (name, source) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            let Some(source) = source else { continue };
            environment.add_template_owned(name, as_jinja2_reads(source)).map_err(|error| anyhow!("{error}"))?;
        }
        Ok(Self(environment))
    }

    /// Returns a template that writes only roles and contents, with which a chat's length can be estimated.
    pub fn stand_in() -> Result<Self> {
        let default =
            Some("{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}".into());
        Self::new(&Sources { default, tool_use: None }, &SpecialTokens::default(), Date::default())
    }

    /// Renders a conversation. `variables` are the template's other inputs, such as `tools`. With `open_answer`, the
    /// text ends where the assistant's next message begins.
    pub fn render(&self, messages: &[Json], variables: &Map<String, Json>, open_answer: bool) -> Result<String> {
        let mut context = json!({"tools": null, "documents": null});
        variables.iter().for_each(|(name, value)| context[name] = value.clone());
        context["messages"] = messages.iter().map(with_reasoning_aliases).collect();
        context["add_generation_prompt"] = open_answer.into();
        self.chosen(variables)?
            .render(python::value(&context))
            .map_err(|error| anyhow!("the chat template failed: {error}"))
    }

    /// Names those of `variables` that the template never mentions, and that therefore change nothing.
    pub fn unused<'a>(&self, variables: &'a Map<String, Json>) -> Result<Vec<&'a String>> {
        let template = self.chosen(variables)?;
        Ok(variables.keys().filter(|name| !template.source().contains(*name)).collect())
    }

    fn chosen(&self, variables: &Map<String, Json>) -> Result<Template<'_, '_>> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let for_tools = self.0.get_template(TOOL_USE).ok().filter(|_| has_tools);
        for_tools.or(self.0.get_template(DEFAULT).ok()).context("the only chat template is for items with tools")
    }
}

/// Most templates read `reasoning_content` and gpt-oss's reads `thinking`, so transformers fills both.
fn with_reasoning_aliases(message: &Json) -> Json {
    let (Some(fields), Some(reasoning)) =
        (message.as_object(), REASONING_FIELDS.iter().find_map(|name| message.get(name)))
    else {
        return message.clone();
    };
    let alias = |name: &str| [(name.to_owned(), reasoning.clone())];
    alias("thinking").into_iter().chain(fields.clone()).chain(alias("reasoning_content")).collect()
}

fn environment(today: Date) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    python::imitate(&mut environment);
    // Jinja2 escapes for HTML whatever is added to a safe string. minijinja would silently give another text.
    environment
        .add_filter("safe_in_sum", |_: Value| Err::<Value, _>(invalid("adding to a |safe string is not implemented")));
    environment.add_function("raise_exception", |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(invalid)
    });
    Ok(environment)
}

/// Gives a template the line endings that Jinja2 would, marks each sum with a safe string, and neutralises `{% generation %}`, transformers' own tag,
/// which marks text without changing it.
fn as_jinja2_reads(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source
        .replace("\r\n", "\n")
        .replace("|safe +", "|safe_in_sum +")
        .split("{%")
        .map(rewrite)
        .collect::<Vec<_>>()
        .join("{%")
}
