use std::path::PathBuf;

use anyhow::Result;
use kengine_base::printable;
use kengine_study::report;

use super::{Context, stored};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a finished run
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Show the text and the routes of this many tokens [default: 100000, or fewer for a large model]
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// Print the report's path as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { folder, tokens, json }: Arguments, Context { terminal, .. }: &Context) -> Result<()> {
    let path = report(&stored::open(&folder)?, tokens)?.display().to_string();
    if json {
        return terminal.print_json(&serde_json::json!({"report": path}));
    }
    terminal.print(&printable(&path));
    Ok(())
}
