use std::path::PathBuf;

use anyhow::Result;
use kengine_study::merge::{Summary, merge};

use super::{Context, score, stored, sweep};
use crate::arguments::FolderArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folders of all shards, in any order
    #[arg(required = true, value_name = "SHARD")]
    shards: Vec<PathBuf>,
    /// Where the shards' model is now. Only --confirm in a gradient sweep needs it [default: where they found it]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    folder: FolderArguments,
}

pub fn run(
    Arguments { shards, model, folder }: Arguments,
    Context { session, terminal, invocation, .. }: &Context,
) -> Result<()> {
    let shards: Vec<_> = shards.iter().map(|shard| stored::open(shard)).collect::<Result<_>>()?;
    match merge(session, &shards, model.as_deref(), &folder.destination(invocation))? {
        Summary::Sweep(summary) => sweep::show(&summary, folder.json, terminal),
        Summary::Score(summary) => score::show(&summary, folder.json, terminal),
    }
}
