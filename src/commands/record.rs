use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use kengine_study::record::{self, Plan, Tokens};
use kengine_study::{Input, InputSource, Reporter, counted};

use crate::arguments::{JobArguments, PromptArguments, count};
use crate::terminal::Terminal;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stages {
    Whole,
    Digests,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    prompts: PromptArguments,
    /// Walk the tokens of a recording or a vllm.cpp goldens file, besides running free on its prompts
    #[arg(long, value_name = "RECORDING", conflicts_with_all = ["prompt", "input", "chat", "goldens"])]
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
    #[command(flatten)]
    job: JobArguments,
}

impl Arguments {
    pub fn settle(self) -> Result<Plan> {
        let Self { prompts, follow, max_tokens, ignore_eos, stages, whole_layers, goldens, job } = self;
        let (input, tokens) = match follow {
            Some(path) => (Input::plain(InputSource::File(path.clone())), Tokens::Followed(path)),
            None => {
                let input = prompts.settle();
                (input.clone(), Tokens::Own(input))
            }
        };
        let whole_layers = whole_layers.or((stages == Stages::Digests).then(String::new));
        Ok(Plan { settings: job.settle(&input)?, tokens, max_tokens, ignore_eos, whole_layers, goldens })
    }
}

pub fn run(arguments: Arguments, terminal: &Terminal) -> Result<()> {
    let json = arguments.job.output.json;
    let summary = record::record(&arguments.settle()?, &terminal.reporter())?;
    if json {
        return terminal.print_json(&summary);
    }
    summary.text.iter().for_each(|text| terminal.stream(text));
    let (positions, items) =
        (counted(summary.decode_positions, "decode position"), counted(summary.items as usize, "item"));
    let free = summary.free_divergences.map_or(String::new(), |count| format!(" The free run differs at {count}."));
    terminal.note("");
    terminal.note(&format!("Recorded {positions} of {items}.{free}"));
    terminal.note(&format!("The recording is in {}", summary.out));
    Ok(())
}
