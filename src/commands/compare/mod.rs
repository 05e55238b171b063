pub mod findings;

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Result;
use kengine_store::plan::{ComparePlan, Rule, Side};
use kengine_study::Positions;
use kengine_study::compare::{self, Verdict};

use super::{Context, Outcome};
use crate::arguments::{FolderArguments, OutputArguments, count, kernel_from_environment};

#[derive(clap::Args)]
#[group(id = "comparison")]
pub struct Arguments {
    /// A recording, a llama-results or --kl-divergence-base file, vllm.cpp's goldens or stage log, colibri's route trace, or vLLM's routed_experts as .npy
    reference: PathBuf,
    /// Any of the same [default: the other arm of a stage log]
    candidate: Option<PathBuf>,
    /// A flip is hard if its gap is over this many nats
    #[arg(long, value_name = "NATS", default_value_t = 2.5, value_parser = not_negative, help_heading = "Gate")]
    band: f64,
    /// A flip is also hard if the reference's token is not among the candidate's N best
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1..), help_heading = "Gate")]
    top: usize,
    /// Judge only these decode positions, such as 0-15 or 8- [default: all]
    #[arg(long, value_name = "FIRST-LAST", value_parser = window, help_heading = "Gate")]
    window: Option<RangeInclusive<usize>>,
    /// Judge only the tokens within N positions, the prompt's included, as vllm.cpp's device gate does with 32
    #[arg(long, value_name = "N", help_heading = "Gate")]
    walk_steps: Option<usize>,
    /// The difference that counts as rounding [default: 4 units of bf16 or f16, and 2048 of f32]
    #[arg(long, value_name = "ULPS", value_parser = not_negative, help_heading = "Gate")]
    rounding_ulps: Option<f64>,
    /// The token positions of each forward pass in a log or a trace, in order: 0- or 0-4,skip,4- or 0+5,5-9,1:0-
    #[arg(long, value_name = "LIST", value_parser = positions, help_heading = "Logs")]
    positions: Option<String>,
    /// The same for the reference alone, if its forward passes have other positions
    #[arg(long, value_name = "LIST", value_parser = positions, help_heading = "Logs")]
    reference_positions: Option<String>,
    /// The prompt's tokens, which give decode positions if neither run says
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 32), help_heading = "Logs")]
    prompt_length: Option<usize>,
    /// The arm of the reference's log [default: its only one, or CPU]
    #[arg(long, value_name = "ARM", help_heading = "Logs")]
    reference_arm: Option<String>,
    /// The arm of the candidate's log [default: its only one, or the one that is not CPU]
    #[arg(long, value_name = "ARM", help_heading = "Logs")]
    candidate_arm: Option<String>,
    #[command(flatten)]
    output: OutputArguments,
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| *value >= 0.0 && value.is_finite()).ok_or("expected a number of 0 or more")
}

/// A plan keeps the text, which is checked here so that the error names the flag.
fn positions(text: &str) -> Result<String> {
    text.parse::<Positions>().map(|_| text.to_owned())
}

fn window(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let last = if last.is_empty() { Ok(u32::MAX as usize) } else { last.parse() };
    let range = first.parse().ok().zip(last.ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("expected decode positions such as 0-15, 8- or 3")
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.output.folder.clone()
    }

    pub fn settle(self) -> ComparePlan {
        let Self { band, top, window, walk_steps, rounding_ulps, .. } = self;
        let is_alone = self.candidate.is_none();
        let candidate = self.candidate.unwrap_or_else(|| self.reference.clone());
        let positions = self.reference_positions.or(self.positions.clone());
        ComparePlan {
            reference: Side { path: self.reference, positions, arm: self.reference_arm },
            candidate: Side { path: candidate, positions: self.positions, arm: self.candidate_arm },
            needs_two_arms: is_alone,
            prompt_length: self.prompt_length,
            rule: Rule { band, top, window, walk_steps, rounding_ulps },
            kernel: kernel_from_environment(),
            format: self.output.format(),
        }
    }
}

pub fn run(arguments: Arguments, Context { session, terminal, invocation, .. }: &Context) -> Result<Outcome> {
    let (folder, plan) = (arguments.folder(), arguments.settle());
    let summary = compare::compare(session, &plan, &folder.destination(invocation))?;
    if folder.json {
        terminal.print_json(&summary)?;
    } else {
        terminal.print(&findings::all(&summary, &plan.rule));
        terminal.note_results(&summary.out);
    }
    Ok(Outcome::of_gate(summary.verdict == Verdict::Pass))
}
