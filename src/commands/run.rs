use anyhow::Result;
use kengine_base::counted;
use kengine_base::{Reporter, printable};
use kengine_engine::Sampling;
use kengine_store::plan::{Plan, RunPlan};
use kengine_study::run::{self, LayerLoad, Summary, TextSink};

use super::Context;
use crate::arguments::{FolderArguments, InputArguments, JobArguments};
use crate::terminal::numbers::{BARS, MAX_BARS};
use crate::terminal::{Terminal, columns};

const DEFAULT_MAX_TOKENS: usize = 256;
/// The load's table names this many experts that tie as a layer's busiest.
const MAX_NAMED: usize = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The most tokens to generate for an item; 0 only reads the prompt [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Go on past an end token
    #[arg(long)]
    ignore_eos: bool,
    /// Stop an item once its answer holds this text. Repeat it for more
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    prompts: InputArguments,
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true, help_heading = "Sampling")]
    temperature: f64,
    /// Sample among the K likeliest tokens
    #[arg(long, value_name = "K", help_heading = "Sampling")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    top_p: Option<f64>,
    /// The same seed gives the same samples, and the same items under --shuffle
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Sampling")]
    seed: u64,
    #[command(flatten)]
    job: JobArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.job.output.folder.clone()
    }

    pub fn settle(self) -> RunPlan {
        let Self { prompts, max_tokens, ignore_eos, stop, temperature, top_k, top_p, seed, job } = self;
        let sampling = Sampling { temperature, top_k, top_p, seed };
        let (model, probes, format) = job.settle();
        let (needs_room, max_tokens) = (max_tokens.is_some(), max_tokens.unwrap_or(DEFAULT_MAX_TOKENS));
        RunPlan {
            model,
            input: prompts.settle(seed),
            probes,
            format,
            max_tokens,
            needs_room,
            ignore_eos,
            sampling,
            stop,
        }
    }
}

struct Answers<'a>(&'a Terminal);

impl TextSink for Answers<'_> {
    fn piece(&mut self, text: &str) {
        self.0.stream(text);
    }

    fn answer(&mut self, id: &str, text: &str) {
        self.0.print(&format!("{}: {}", printable(id), printable(text)));
    }
}

pub fn run(arguments: Arguments, context @ Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    if arguments.prompts.show_tokens {
        let json = arguments.folder().json;
        return super::tokens::show(&Plan::Run(arguments.settle()), json, context);
    }
    let (folder, plan) = (arguments.folder(), arguments.settle());
    let sink: Option<&mut dyn TextSink> = if folder.json { None } else { Some(&mut Answers(terminal)) };
    let summary = run::run(session, &plan, &folder.destination(invocation), sink)?;
    if folder.json {
        return terminal.print_json(&summary);
    }
    if let Some(layers) = summary.expert_load.as_ref().filter(|layers| !layers.is_empty()) {
        terminal.print(&expert_load(layers));
    }
    terminal.note("");
    terminal.note(&speed(&summary));
    terminal.note_results(&summary.out);
    Ok(())
}

fn speed(Summary { speed, cut_short, items, .. }: &Summary) -> String {
    let rate = |rate: Option<f64>| rate.map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"));
    let (prefill, decode) = (rate(speed.prefill_tokens_per_second), rate(speed.decode_tokens_per_second));
    let stopped = match (cut_short, items) {
        (0, _) => String::new(),
        (_, 1) => " Stopped at the limit (--max-tokens).".into(),
        _ => format!(" {cut_short} of {items} items stopped at the limit (--max-tokens)."),
    };
    format!(
        "Read {}{prefill}, generated {}{decode}.{stopped}",
        counted(speed.prompt_tokens, "token"),
        speed.generated_tokens
    )
}

/// Names the experts that were chosen `most` times, or counts them if they are many.
fn busiest(counts: &[u64], most: u64) -> String {
    let tied: Vec<String> =
        (0..counts.len()).filter(|&expert| counts[expert] == most).map(|expert| expert.to_string()).collect();
    if tied.len() > MAX_NAMED { format!("{} tie", tied.len()) } else { tied.join(",") }
}

fn expert_load(layers: &[LayerLoad]) -> String {
    let experts = layers.first().map_or(0, |load| load.counts.len());
    let shown = if experts <= MAX_BARS { format!("experts 0-{}", experts.saturating_sub(1)) } else { String::new() };
    let mut rows = vec![["layer", &shown, "used", "busiest", "its share"].map(str::to_owned)];
    for LayerLoad { layer, counts } in layers {
        let most = counts.iter().copied().max().unwrap_or(0);
        let bar = |&count: &u64| if count == 0 { '·' } else { BARS[(count * 8).div_ceil(most) as usize - 1] };
        rows.push([
            layer.to_string(),
            counts.iter().filter(|_| experts <= MAX_BARS).map(bar).collect(),
            counts.iter().filter(|&&count| count > 0).count().to_string(),
            busiest(counts, most),
            format!("{:.1}%", 100.0 * most as f64 / counts.iter().sum::<u64>().max(1) as f64),
        ]);
    }
    format!("\nExpert load by layer, against the layer's busiest expert (· is unused)\n{}", columns(&rows, "><>>>"))
}
