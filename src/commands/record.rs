use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use kengine_base::{Reporter, counted};
use kengine_store::plan::{Plan, RecordPlan, Tokens};
use kengine_study::record;

use super::Context;
use crate::arguments::{FolderArguments, InputArguments, JobArguments, count};

const DEFAULT_MAX_TOKENS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stages {
    Whole,
    Digests,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Walk the tokens of a recording, of vllm.cpp's goldens, or of a llama-results or --kl-divergence-base file
    #[arg(long, value_name = "RECORDING", conflicts_with_all = ["prompt", "input", "chat", "join", "template_var", "add_bos", "show_tokens", "goldens"])]
    follow: Option<PathBuf>,
    /// The most tokens after each prompt [default: 32, or all that are followed]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 32))]
    max_tokens: Option<usize>,
    /// Go on past an end token, as --follow and --goldens always do
    #[arg(long)]
    ignore_eos: bool,
    /// How to save the stages. Logits and routes are always whole
    #[arg(long, value_enum, default_value = "whole")]
    stages: Stages,
    /// Save only these layers' stages whole, such as 4-5, and the others as digests
    #[arg(long, value_name = "LAYERS")]
    whole_layers: Option<String>,
    /// Also write a vllm.cpp goldens file
    #[arg(long, value_name = "FILE")]
    goldens: Option<PathBuf>,
    /// The seed of --shuffle
    #[arg(long, value_name = "N", default_value_t = 0, requires = "shuffle")]
    seed: u64,
    #[command(flatten)]
    prompts: InputArguments,
    #[command(flatten)]
    job: JobArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.job.output.folder.clone()
    }

    pub fn settle(self) -> RecordPlan {
        let Self { prompts, follow, max_tokens, ignore_eos, stages, whole_layers, goldens, seed, job } = self;
        let (tokens, max_tokens) = match follow {
            Some(path) => (Tokens::Followed(path), max_tokens),
            None => (Tokens::Own(prompts.settle(seed)), max_tokens.or(Some(DEFAULT_MAX_TOKENS))),
        };
        let whole_layers = whole_layers.or((stages == Stages::Digests).then(String::new));
        let (model, probes, format) = job.settle();
        RecordPlan { model, tokens, probes, format, max_tokens, ignore_eos, whole_layers, goldens, walks_only: false }
    }
}

pub fn run(arguments: Arguments, context @ Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    if arguments.prompts.show_tokens {
        let json = arguments.folder().json;
        return super::tokens::show(&Plan::Record(arguments.settle()), json, context);
    }
    let (folder, plan) = (arguments.folder(), arguments.settle());
    let summary = record::record(session, &plan, &folder.destination(invocation))?;
    if folder.json {
        return terminal.print_json(&summary);
    }
    summary.text.iter().for_each(|text| terminal.stream(text));
    let (positions, items) =
        (counted(summary.decode_positions, "decode position"), counted(summary.items as usize, "item"));
    let differs = |count| format!(" Generating freely, the model gives another token at {count} of them.");
    let free = summary.free_divergences.map_or(String::new(), differs);
    terminal.note("");
    terminal.note(&format!("Recorded {positions} of {items}.{free}"));
    terminal.note(&format!("The recording is in {}", summary.out));
    Ok(())
}
