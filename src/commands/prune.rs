use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use kengine_study::Reporter;
use kengine_study::prune::{self, Choice, Plan, Ranking};

use super::score::comparison;
use crate::arguments::{ModelArguments, typed_command};
use crate::terminal::Terminal;

#[derive(Clone, Copy, ValueEnum)]
enum By {
    /// The KL that removing the expert causes
    Kl,
    /// The rise in NLL that removing it causes
    DeltaNll,
    /// Its mean of gate times output norm
    Reap,
    /// How often it is chosen
    Frequency,
    /// A draw from --seed, as a control
    Random,
}

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.help("Where the swept model is now [default: where the sweep found it]")))]
pub struct Arguments {
    /// The folder of a finished sweep
    sweep: PathBuf,
    /// The experts to keep in each layer
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// What ranks the experts of a layer
    #[arg(long, value_enum, default_value = "kl")]
    by: By,
    /// Remove these instead, as many from every layer: cells such as 3:7,5:1, or a file of them
    #[arg(long, value_name = "CELLS", conflicts_with_all = ["keep", "by"])]
    remove: Option<String>,
    /// Of the interval and of --by random
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The folder for the new checkpoint
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Replace an earlier checkpoint in --out
    #[arg(long)]
    force: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn run(arguments: Arguments, terminal: &Terminal) -> Result<()> {
    let Arguments { sweep, keep, by, remove, seed, out, force, json, model } = arguments;
    let by = match by {
        By::Kl => Ranking::Kl,
        By::DeltaNll => Ranking::DeltaNll,
        By::Reap => Ranking::Reap,
        By::Frequency => Ranking::Frequency,
        By::Random => Ranking::Random,
    };
    let choice = remove.map(Choice::Remove).or(keep.map(|count| Choice::Keep { count, by }));
    let choice = choice.context("say which experts go, with --keep N or --remove CELLS")?;
    let names_model = model.model.is_some();
    let plan = Plan { command: typed_command(), sweep, model: model.settle()?, names_model, choice, seed, out, force };
    let summary = prune::prune(&plan, terminal)?;
    if json {
        return terminal.print_json(&summary);
    }
    let [before, after] =
        [summary.weights_bytes_before, summary.weights_bytes].map(|bytes| indicatif::DecimalBytes(bytes as u64));
    terminal.print(&format!(
        "Kept {} of {} experts in each layer: {after} of {before}.\nWithout all {} at once, on the sweep's own corpus:\n\n{}",
        summary.experts,
        summary.experts_before,
        summary.removed.len(),
        comparison(&summary.joint, "pruned")
    ));
    terminal.note(&format!("The checkpoint is in {}. Other text may suffer more: score it on some.", summary.out));
    Ok(())
}
