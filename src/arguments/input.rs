//! The flags that say what a job reads, and how that becomes tokens.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use kengine_store::plan::{Field, Input, InputFormat, InputSource, Prompting, Reading, Shard, Source};
use serde_json::Value as Json;

use super::count;

const EXAMPLE_PROMPT: &str = "In two sentences, why is the sky blue?";

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    /// JSON Lines, or a JSON array
    #[value(alias = "json")]
    Jsonl,
    /// Cells between commas, semicolons or tabs, under a header
    #[value(alias = "tsv")]
    Csv,
    /// An item in each row
    Parquet,
    /// Running text, cut into windows
    Text,
    /// Plain text with an item on each line
    Lines,
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct InputArguments {
    /// Items in JSON, CSV, TSV, Parquet or plain text, gzipped or not; a folder of text files; or - for stdin. Repeat it for more, which get the label `source`
    #[arg(long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// One text instead
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["input", "ReadingArguments"], allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    reading: ReadingArguments,
    #[command(flatten)]
    prompting: PromptingArguments,
    /// Only print the first items as the model would see them, with the scored part marked
    #[arg(long)]
    pub show_tokens: bool,
}

/// The flags that say on which text a pruned model is measured.
#[derive(Args)]
#[command(next_help_heading = "Held-out text", mut_group("PromptingArguments", |group| group.requires("input")))]
pub struct HeldOutArguments {
    /// Measure the pruned model on these items, and not on the sweep's own. They are read as --input is in `score`
    #[arg(long = "held-out", value_name = "FILE")]
    input: Vec<PathBuf>,
    #[command(flatten)]
    reading: ReadingArguments,
    #[command(flatten)]
    prompting: PromptingArguments,
}

/// The flags that say how an item becomes tokens.
#[derive(Args)]
struct PromptingArguments {
    /// Put this between a prompt and its continuation or choice, such as " "
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    join: Option<String>,
    /// Send a prompt as a user's message, through the model's chat template. A continuation or choice is the answer
    #[arg(long)]
    chat: bool,
    /// Set a variable of the chat template, such as enable_thinking=false. VALUE is JSON, or else text
    #[arg(long, value_name = "KEY=VALUE", value_parser = template_variable)]
    template_var: Vec<(String, Json)>,
    /// Begin plain text with a BOS even if the tokenizer adds none
    #[arg(long)]
    add_bos: bool,
}

/// The flags that say how to read `--input`.
#[derive(Args)]
#[group(requires = "input", multiple = true)]
struct ReadingArguments {
    /// How to read the files [default: by the file's name, or else jsonl]
    #[arg(long, value_enum, value_name = "FORMAT")]
    input_format: Option<FormatName>,
    /// Take id, text, prompt, continuation, messages, choices, choice_labels, answer, tools, documents, donor, target, contrast or positions from a column or a dotted path. Repeat it for more
    #[arg(long, value_name = "ROLE=COLUMN")]
    field: Vec<Field>,
    /// The column that holds the text, or the prompt if the item has a continuation or choices
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The tokens in each item that is cut from running text [default: 512]
    #[arg(long, value_name = "TOKENS", value_parser = count(2..=1 << 32))]
    window: Option<usize>,
    /// Take only the first N items of each input
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 32))]
    limit: Option<usize>,
    /// Make those of --limit a random sample, by --seed
    #[arg(long, requires = "limit")]
    shuffle: bool,
    /// Leave out an item that cannot be used, such as one that is too long, with a warning
    #[arg(long)]
    skip_invalid: bool,
}

fn template_variable(text: &str) -> Result<(String, Json), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected KEY=VALUE")?;
    // As text, Python's False would count as true.
    let json = match value {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Ok((name.into(), serde_json::from_str(json).unwrap_or(value.into())))
}

impl InputArguments {
    /// Without `--input` or `--prompt`, the input is an example question.
    pub fn settle(&self, seed: u64) -> Input {
        let Self { input: paths, prompt, reading, prompting, show_tokens: _ } = self;
        let sources = match prompt {
            Some(text) => Input::plain(InputSource::Prompt(text.clone())).sources,
            None if paths.is_empty() => Input::plain(InputSource::Example(EXAMPLE_PROMPT.into())).sources,
            None => sources(paths),
        };
        Input { sources, reading: reading.settle(seed), prompting: prompting.settle() }
    }
}

impl HeldOutArguments {
    pub fn settle(&self, seed: u64) -> Option<Input> {
        let Self { input: paths, reading, prompting } = self;
        paths.first().map(|_| Input {
            sources: sources(paths),
            reading: reading.settle(seed),
            prompting: prompting.settle(),
        })
    }
}

impl PromptingArguments {
    fn settle(&self) -> Prompting {
        let template_variables = self.template_var.iter().cloned().collect();
        Prompting { chat: self.chat, template_variables, join: self.join.clone(), add_bos: self.add_bos }
    }
}

fn sources(paths: &[PathBuf]) -> Vec<Source> {
    let source = |path: &PathBuf| Source {
        contents: unless_stdin(path.clone()).map_or(InputSource::Stdin, InputSource::File),
        label: (paths.len() > 1).then(|| label(path, paths)),
    };
    paths.iter().map(source).collect()
}

/// An input is known by its file's name, or by its whole path if another has that name too.
fn label(path: &Path, all: &[PathBuf]) -> String {
    let is_unique = all.iter().filter(|other| other.file_name() == path.file_name()).count() == 1;
    path.file_name().filter(|_| is_unique).unwrap_or(path.as_os_str()).to_string_lossy().into()
}

impl ReadingArguments {
    fn settle(&self, seed: u64) -> Reading {
        let format = self.input_format.map(|name| match name {
            FormatName::Jsonl => InputFormat::Json,
            FormatName::Csv => InputFormat::Csv,
            FormatName::Parquet => InputFormat::Parquet,
            FormatName::Text => InputFormat::Text,
            FormatName::Lines => InputFormat::Lines,
        });
        Reading {
            format,
            text_field: self.text_field.clone(),
            fields: self.field.clone(),
            window: self.window,
            limit: self.limit,
            shuffle_seed: self.shuffle.then_some(seed),
            skips_invalid: self.skip_invalid,
            llama_perplexity: false,
        }
    }
}

/// The flags of a job that scores text.
#[derive(Args)]
pub struct CorpusArguments {
    /// Also give the figures for each value of this label. Repeat it for more
    #[arg(long, value_name = "LABEL")]
    pub by: Vec<String>,
    /// The seed of the intervals and all other draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Do only part I of N, counted from 0, for `kengine merge`
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
    #[command(flatten)]
    pub items: InputArguments,
}

impl CorpusArguments {
    pub fn input(&self) -> Result<Input> {
        let has_text = self.items.prompt.is_some() || !self.items.input.is_empty();
        ensure!(has_text, "there is no text to score: give --input, such as examples/corpus.jsonl, or --prompt");
        Ok(self.items.settle(self.seed))
    }
}

/// A path of `-` stands for stdin.
pub fn unless_stdin(path: PathBuf) -> Option<PathBuf> {
    (path.as_os_str() != "-").then_some(path)
}
