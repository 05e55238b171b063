use std::path::PathBuf;

use anyhow::Result;
use kengine_study::shard::{Merged, merge};

use super::{score, sweep};
use crate::arguments::typed_command;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folders of all shards, in any order
    #[arg(required = true, value_name = "SHARD")]
    shards: Vec<PathBuf>,
    /// The run folder [default: a new one under kengine-runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace earlier results in --out
    #[arg(long)]
    force: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { shards, out, force, json }: Arguments, terminal: &Terminal) -> Result<()> {
    match merge(&shards, out, force, &typed_command())? {
        Merged::Sweep(summary) => sweep::show(&summary, json, terminal),
        Merged::Score(summary) => score::show(&summary, json, terminal),
    }
}
