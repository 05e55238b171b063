use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use kengine_base::Reporter;
use kengine_store::Destination;
use kengine_store::plan::{Choice, PrunePlan, Ranking};
use kengine_study::prune;

use super::Context;
use super::score::comparison;
use crate::arguments::{FolderArguments, HeldOutArguments, ModelArguments, count};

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
    /// The mean norm of its output
    MeanNorm,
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
    /// Reach --keep in R rounds, and estimate the KL again from gradients before each later one [default: 1]
    #[arg(long, value_name = "R", requires = "keep", value_parser = count(1..))]
    rounds: Option<usize>,
    /// Remove these instead, as many from every layer: cells such as 3:7,5:1, or a file of them
    #[arg(long, value_name = "CELLS", conflicts_with_all = ["keep", "by", "rounds"])]
    remove: Option<String>,
    /// The seed of the interval, of --by random and of the draws in later rounds
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The folder for the new checkpoint, or NAME.gguf if the model is GGUF
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Replace an earlier checkpoint in --out
    #[arg(long)]
    force: bool,
    /// Begin unfinished rounds again. Without it the same command resumes, even with --force
    #[arg(long)]
    pub restart: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    held_out: HeldOutArguments,
    #[command(flatten)]
    model: ModelArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        FolderArguments { out: Some(self.out.clone()), force: self.force, json: self.json }
    }

    pub fn settle(self) -> Result<PrunePlan> {
        let Self { sweep, keep, by, remove, seed, model, rounds, held_out, .. } = self;
        let by = match by {
            By::Kl => Ranking::Kl,
            By::DeltaNll => Ranking::DeltaNll,
            By::Reap => Ranking::Reap,
            By::Frequency => Ranking::Frequency,
            By::MeanNorm => Ranking::MeanNorm,
            By::Random => Ranking::Random,
        };
        let choice = remove.map(Choice::Remove).or(keep.map(|count| Choice::Keep { count, by }));
        let choice = choice.context("say which experts go, with --keep N or --remove CELLS")?;
        let names_model = model.model.is_some();
        Ok(PrunePlan {
            sweep,
            model: model.settle(),
            names_model,
            choice,
            seed,
            rounds,
            held_out: held_out.settle(seed),
        })
    }
}

pub fn run(arguments: Arguments, Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    let folder = arguments.folder();
    let destination = Destination { restart: arguments.restart, ..folder.destination(invocation) };
    let summary = prune::prune(session, &arguments.settle()?, &destination)?;
    if folder.json {
        return terminal.print_json(&summary);
    }
    let [before, after] =
        [summary.weights_bytes_before, summary.weights_bytes].map(|bytes| indicatif::DecimalBytes(bytes as u64));
    terminal.print(&format!(
        "Kept {} of {} experts in each layer: {after} of {before}.\nWithout all {} removed experts at once, on \
         {}:\n\n{}",
        summary.experts,
        summary.experts_before,
        summary.removed.len(),
        if summary.held_out { "the held-out text" } else { "the sweep's own corpus" },
        comparison(&summary.joint, ["untouched", "pruned"])
    ));
    let advice = if summary.held_out {
        "Check its generated answers too: they can suffer far more than the NLL."
    } else {
        "Other text may suffer more: measure some with --held-out."
    };
    terminal.note(&format!("The checkpoint is in {}. {advice}", summary.out));
    Ok(())
}
