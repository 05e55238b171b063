//! A checkpoint's chat template, rendered as transformers renders it but on a fixed date.

use std::io;

use anyhow::{Result, anyhow};
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Value as Json, json};

const NAME: &str = "chat template";

/// The most template instructions that one conversation may run. The limit stops a template that would loop for ever.
const FUEL: u64 = 200_000_000;

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// Compiles a template. `tokens` has the variable name and the text of each special token.
    pub(super) fn parse<'a>(
        source: &str,
        tokens: impl Iterator<Item = (&'static str, &'a str)>,
        today: Date,
    ) -> Result<Self> {
        let mut environment = environment(today)?;
        tokens.for_each(|(name, text)| environment.add_global(name, text.to_owned()));
        environment.add_template_owned(NAME, without_generation_tags(source)).map_err(|error| anyhow!("{error}"))?;
        Ok(Self(environment))
    }

    /// Renders a conversation. With `open_answer`, the text ends where the assistant's next message begins.
    pub fn render(&self, messages: &[Json], open_answer: bool) -> Result<String> {
        let context =
            json!({"messages": messages, "add_generation_prompt": open_answer, "tools": null, "documents": null});
        (self.0.get_template(NAME))
            .and_then(|template| template.render(Serde(&context)))
            .map_err(|error| anyhow!("the chat template failed: {error}"))
    }
}

fn environment(today: Date) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(invalid)
    });
    Ok(environment)
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Neutralises `{% generation %}`, transformers' own tag, which marks text without changing it.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The `tojson` filter. It follows Python's `json.dumps`, which unlike Jinja's filter leaves `<` and `'` alone.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson(ensure_ascii=true) is not implemented"));
    }
    options.assert_all_used()?;
    let mut text = Vec::new();
    let spaces = vec![b' '; indent.unwrap_or(0).into()];
    match indent {
        Some(_) => value.serialize(&mut Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(&spaces))),
        None => value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)),
    }
    .map_err(invalid)?;
    String::from_utf8(text).map_err(invalid)
}

/// A JSON formatter that writes one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
