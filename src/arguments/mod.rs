//! The flags that several commands share, and the parts of a plan that they become.

mod input;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use jiff::civil::Date;
use kengine_engine::{Device, Precisions};
use kengine_host::Limits;
use kengine_store::plan::{ModelPlan, ProbePlan};
use kengine_store::{Destination, Format};

use crate::invocation::Invocation;
pub use input::{CorpusArguments, HeldOutArguments, InputArguments, unless_stdin};

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const DEFAULT_BATCH_TOKENS: usize = 512;
const KERNEL_VARIABLE: &str = "KENGINE_KERNEL";

pub fn count(range: impl std::ops::RangeBounds<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A folder, a GGUF file, or a hub id with an optional @REVISION [default: ibm-granite/granite-3.1-1b-a400m-instruct]
    #[arg(long)]
    pub model: Option<String>,
    /// f32, bf16 or int8, then any exceptions for residual, norms, attention, router, experts or head: bf16,router=f32
    #[arg(long, default_value = "f32")]
    precision: Precisions,
    /// cpu, cuda, cuda:N, or candle-cpu, which stands in for a GPU and gives its bits
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// CPU threads [default: all that are available]
    #[arg(long, value_name = "N", value_parser = count(1..=ModelPlan::MAX_THREADS as u64))]
    threads: Option<usize>,
    /// For --device cpu: avx512-bf16, avx512, avx2, neon or portable. In f32 all give the same bits [default: the fastest]
    #[arg(long, value_name = "NAME", env = KERNEL_VARIABLE, hide_env_values = true)]
    kernel: Option<String>,
    /// The most tokens in one step of the forward pass. It changes no result [default: 512, and 2048 in a sweep]
    #[arg(long, value_name = "N", value_parser = count(1..=ModelPlan::MAX_BATCH_TOKENS as u64))]
    pub batch_tokens: Option<usize>,
    /// The memory for the key-value caches of the items in flight [default: half of what is free beside the weights]
    #[arg(long, value_name = "MIB", value_parser = count(1..=1 << 30))]
    cache_mib: Option<usize>,
    /// The day that a chat template takes for today
    #[arg(long, value_name = "YYYY-MM-DD", default_value = "2025-01-01")]
    date: Date,
    /// The epsilon of the norms inside latent attention. vLLM, SGLang and llama.cpp use the config's rms_norm_eps [default: 1e-6, as in transformers]
    #[arg(long, value_name = "EPSILON")]
    latent_norm_eps: Option<f32>,
}

impl ModelArguments {
    pub fn settle(self) -> ModelPlan {
        ModelPlan {
            name: self.model.unwrap_or_else(|| DEFAULT_MODEL.into()),
            precision: self.precision,
            device: self.device,
            kernel: self.kernel.filter(|name| !name.is_empty()),
            threads: self.threads,
            batch_tokens: self.batch_tokens.unwrap_or(DEFAULT_BATCH_TOKENS),
            cache_bytes: self.cache_mib.map(|mib| mib << 20),
            date: self.date,
            latent_norm_eps: self.latent_norm_eps,
        }
    }
}

/// The kernel that the environment asks for, for a command that has no flag for one.
pub fn kernel_from_environment() -> Option<String> {
    kengine_base::variable(KERNEL_VARIABLE)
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

/// The flags of every command that writes a run folder.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Output")]
pub struct FolderArguments {
    /// The run folder [default: a new one under kengine-runs/]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Replace earlier results in --out
    #[arg(long)]
    pub force: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    pub json: bool,
}

impl FolderArguments {
    pub fn destination(&self, invocation: &Invocation) -> Destination {
        let Invocation { command, recipe } = invocation.clone();
        Destination { out: self.out.clone(), force: self.force, command, recipe, ..Destination::default() }
    }
}

#[derive(Args)]
pub struct OutputArguments {
    #[command(flatten)]
    pub folder: FolderArguments,
    /// The format of tables
    #[arg(long, value_enum, default_value = "parquet", help_heading = "Output")]
    format: TableFormat,
}

impl OutputArguments {
    pub fn format(&self) -> Format {
        match self.format {
            TableFormat::Parquet => Format::Parquet,
            TableFormat::Jsonl => Format::Jsonl,
            TableFormat::Csv => Format::Csv,
        }
    }
}

/// The flags of a job that takes the user's probes.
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
    pub fn settle(self) -> (ModelPlan, ProbePlan, Format) {
        let probes = ProbePlan { probes: self.probe, options: self.set, kept_in: None, limits: self.limits.settle() };
        (self.model.settle(), probes, self.output.format())
    }
}
