//! The flags that several commands share, and the settings that they become.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use kengine_study::probes::ProbeRequests;
use kengine_study::shard::Shard;
use kengine_study::{
    Date, Destination, Device, Format, Input, InputSource, Kernel, Limits, ModelSettings, Placement, Precisions,
    Settings,
};

use crate::reading::ReadingArguments;

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const DEFAULT_BATCH_TOKENS: usize = 512;
const MAX_THREADS: u64 = 1024;
const MAX_BATCH_TOKENS: u64 = 1 << 20;

pub fn count(range: impl std::ops::RangeBounds<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A folder, a GGUF file, or a hub id with an optional @REVISION [default: ibm-granite/granite-3.1-1b-a400m-instruct]
    #[arg(long)]
    pub model: Option<String>,
    /// f32 or bf16, then any exceptions for residual, norms, attention, router, experts or head: bf16,router=f32
    #[arg(long, default_value = "f32")]
    precision: Precisions,
    /// cpu, cuda, cuda:N, or candle-cpu, which runs the code for CUDA on the CPU
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// CPU threads [default: all that are available]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_THREADS))]
    threads: Option<usize>,
    /// For --device cpu: avx512-bf16, avx512, avx2, neon or portable. In f32 all give the same bits [default: the fastest]
    #[arg(long, value_name = "NAME", env = "KENGINE_KERNEL", hide_env_values = true)]
    kernel: Option<String>,
    /// The most tokens in one step of the forward pass. On --device cpu it changes no result [default: 512, and 2048 in a sweep]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_BATCH_TOKENS))]
    pub batch_tokens: Option<usize>,
    /// The day that a chat template takes for today
    #[arg(long, value_name = "YYYY-MM-DD", default_value = "2025-01-01")]
    date: Date,
}

impl ModelArguments {
    pub fn settle(self) -> Result<ModelSettings> {
        let kernel =
            self.kernel.filter(|name| !name.is_empty()).map_or(Ok(Kernel::fastest()), |name| Kernel::named(&name))?;
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        Ok(ModelSettings {
            name: self.model.unwrap_or_else(|| DEFAULT_MODEL.into()),
            placement: Placement { device: self.device, kernel, threads, precisions: self.precision },
            batch_tokens: self.batch_tokens.unwrap_or(DEFAULT_BATCH_TOKENS),
            date: self.date,
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Limits for each probe")]
pub struct LimitArguments {
    /// The time for one call
    #[arg(long, value_name = "SECONDS", default_value_t = Limits::DEFAULT.time.as_secs_f64(), value_parser = seconds)]
    probe_timeout: f64,
    /// Its memory
    #[arg(long, value_name = "MIB", default_value_t = Limits::DEFAULT.memory_mib)]
    probe_memory_mib: u32,
    /// All that it writes, before compression
    #[arg(long, value_name = "MIB", default_value_t = Limits::DEFAULT.output_mib)]
    probe_output_mib: u32,
    /// All that it logs and prints
    #[arg(long, value_name = "MIB", default_value_t = Limits::DEFAULT.log_mib)]
    probe_log_mib: u32,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds| *seconds > 0.0 && *seconds <= 1e6)
        .ok_or("expected a number above 0 and up to 1000000")
}

impl LimitArguments {
    pub fn settle(self) -> Limits {
        Limits {
            time: Duration::from_secs_f64(self.probe_timeout),
            memory_mib: self.probe_memory_mib,
            output_mib: self.probe_output_mib,
            log_mib: self.probe_log_mib,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum TableFormat {
    Parquet,
    Jsonl,
    Csv,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArguments {
    /// The run folder [default: a new one under kengine-runs/]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Replace earlier results in --out
    #[arg(long)]
    pub force: bool,
    /// The format of tables
    #[arg(long, value_enum, default_value = "parquet")]
    format: TableFormat,
    /// Print only the summary, as JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputArguments {
    pub fn settle(self, input: &Input, model: &ModelSettings) -> Destination {
        let mut inputs = model_files(model);
        if let InputSource::File(path) = &input.source {
            inputs.push(path.clone());
        }
        self.reading(inputs)
    }

    /// A folder among `inputs` is a run folder.
    pub fn reading(self, inputs: Vec<PathBuf>) -> Destination {
        let format = match self.format {
            TableFormat::Parquet => Format::Parquet,
            TableFormat::Jsonl => Format::Jsonl,
            TableFormat::Csv => Format::Csv,
        };
        Destination { out: self.out, force: self.force, format, inputs: inputs.into_iter().map(guarded).collect() }
    }
}

/// The file that stands for an input, which every job that replaces a run folder rewrites.
fn guarded(input: PathBuf) -> PathBuf {
    if input.is_dir() { input.join("run.json") } else { input }
}

pub fn model_files(model: &ModelSettings) -> Vec<PathBuf> {
    let path = Path::new(&model.name);
    vec![if path.is_file() { path.into() } else { path.join("config.json") }]
}

/// Those of a job that scores text.
#[derive(Args)]
pub struct CorpusArguments {
    /// Items in JSON, CSV, TSV, Parquet or plain text, gzipped or not; a folder of text files; or - for stdin
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingArguments,
    /// One text to score instead
    #[arg(long, value_name = "TEXT", conflicts_with = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Send each item's prompt as a user's message, and score its continuation or choices as the answer
    #[arg(long)]
    chat: bool,
    /// Also give the figures for each value of this label. Repeat it for more
    #[arg(long, value_name = "LABEL")]
    pub by: Vec<String>,
    /// Of the intervals and all other draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Do only part I of N, counted from 0, for `kengine merge`
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

impl CorpusArguments {
    pub fn input(&self) -> Result<Input> {
        let source = self.prompt.clone().map(InputSource::Prompt).or(self.input.clone().map(input_source));
        let source =
            source.context("there is no text to score: give --input, such as examples/corpus.jsonl, or --prompt")?;
        Ok(Input { source, chat: self.chat, reading: self.reading.settle() })
    }
}

/// Those of a job that takes the user's probes.
#[derive(Args)]
pub struct JobArguments {
    /// A probe: a .wasm, .py or .kprobe file, oci://REF, or a built-in name. Repeat it for more; they run in this order
    #[arg(long, value_name = "[ALIAS=]PROBE", help_heading = "Probes")]
    probe: Vec<String>,
    /// Set a probe's option; `kengine probe inspect` lists them
    #[arg(long, value_name = "PROBE.KEY=VALUE", help_heading = "Probes")]
    set: Vec<String>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    pub output: OutputArguments,
    #[command(flatten)]
    limits: LimitArguments,
}

impl JobArguments {
    pub fn settle(self, input: &Input) -> Result<Settings> {
        let model = self.model.settle()?;
        let mut destination = self.output.settle(input, &model);
        // Each may be a file: whole, or after its equals sign.
        let values = self.probe.iter().chain(&self.set).filter_map(|text| Some(text.split_once('=')?.1));
        let paths = self.probe.iter().map(String::as_str).chain(values).map(PathBuf::from);
        destination.inputs.extend(paths.map(guarded).filter(|path| path.is_file()));
        let probes =
            ProbeRequests { probes: self.probe, options: self.set, kept_in: None, limits: self.limits.settle() };
        Ok(Settings { command: typed_command(), model, probes, destination })
    }
}

/// Without the program's path, which could name the user in a folder that they share.
pub fn typed_command() -> Vec<String> {
    let arguments = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    std::iter::once("kengine".into()).chain(arguments).collect()
}

const EXAMPLE_PROMPT: &str = "In two sentences, why is the sky blue?";

/// Those of a job that generates.
#[derive(Args)]
pub struct PromptArguments {
    /// The text to continue [default: an example question]
    #[arg(long, value_name = "TEXT", conflicts_with = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Items in JSON, CSV, TSV, Parquet or plain text, gzipped or not; a folder of text files; or - for stdin
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingArguments,
    /// Send the text as a user's message, through the model's chat template
    #[arg(long)]
    chat: bool,
}

impl PromptArguments {
    pub fn settle(self) -> Input {
        let source = match self.prompt {
            Some(text) => InputSource::Prompt(text),
            None => self.input.map_or(InputSource::Example(EXAMPLE_PROMPT), input_source),
        };
        Input { source, chat: self.chat, reading: self.reading.settle() }
    }
}

pub fn input_source(path: PathBuf) -> InputSource {
    if path.as_os_str() == "-" { InputSource::Stdin } else { InputSource::File(path) }
}
