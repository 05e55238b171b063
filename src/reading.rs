//! The flags that say how to read `--input`.

use clap::{Args, ValueEnum};
use kengine_study::{InputFormat, Reading};

use crate::arguments::count;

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
pub struct ReadingArguments {
    /// How to read --input [default: by the file's name, or else jsonl]
    #[arg(long, value_enum, value_name = "FORMAT", requires = "input", conflicts_with = "prompt")]
    input_format: Option<FormatName>,
    /// The column that holds the text, if it has another name
    #[arg(long, value_name = "NAME", requires = "input", conflicts_with = "prompt")]
    text_field: Option<String>,
    /// The tokens in each item that is cut from running text [default: 512]
    #[arg(long, value_name = "TOKENS", requires = "input", conflicts_with = "prompt", value_parser = count(2..=1 << 32))]
    window: Option<usize>,
}

impl ReadingArguments {
    pub fn settle(&self) -> Reading {
        let format = self.input_format.map(|name| match name {
            FormatName::Jsonl => InputFormat::Json,
            FormatName::Csv => InputFormat::Csv,
            FormatName::Parquet => InputFormat::Parquet,
            FormatName::Text => InputFormat::Text,
            FormatName::Lines => InputFormat::Lines,
        });
        Reading { format, text_field: self.text_field.clone(), window: self.window }
    }
}
