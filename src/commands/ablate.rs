use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use kengine_base::{Reporter, counted};
use kengine_study::ablate::{self, Plan, Schema};

use super::Context;
use crate::arguments::{ModelArguments, unless_stdin};

const MANIFEST_VARIABLE: &str = "ABLATE_SCORE";

#[derive(Clone, Copy, ValueEnum)]
enum SchemaNumber {
    #[value(name = "1")]
    One,
    #[value(name = "2")]
    Two,
}

#[derive(clap::Args)]
#[command(after_help = "Without --model, the variable SNAP names the model.")]
pub struct Arguments {
    /// The manifest, or - for stdin. A line is: item T n_prompt mode ncells, the cells, the tokens [env: ABLATE_SCORE]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// The records, as JSON Lines. The file appears when it is complete [env: ABLATE_OUT]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write coli-ablate/1 or coli-ablate/2
    #[arg(long, value_enum, default_value = "1")]
    schema: SchemaNumber,
    /// Also write each token's experts and weights after the ablation [env: ROUTE_TRACE]
    #[arg(long, value_name = "FILE")]
    route_trace: Option<PathBuf>,
    /// Replace a file at --out, and one at --route-trace that is no earlier trace
    #[arg(long)]
    force: bool,
    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

/// As in colibri, an empty variable is off.
fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn is_asked_for() -> bool {
    variable(MANIFEST_VARIABLE).is_some()
}

pub fn run(arguments: Arguments, Context { session, terminal, .. }: &Context) -> Result<()> {
    let Arguments { manifest, out, schema, route_trace, force, json, mut model } = arguments;
    let manifest = manifest.or_else(|| variable(MANIFEST_VARIABLE));
    model.model = model.model.or_else(|| Some(variable("SNAP")?.to_string_lossy().into_owned()));
    let plan = Plan {
        manifest: unless_stdin(manifest.context("there is no manifest: give --manifest, or set ABLATE_SCORE")?),
        model: model.settle(),
        out: out.or_else(|| variable("ABLATE_OUT")),
        route_trace: route_trace.or_else(|| variable("ROUTE_TRACE")),
        schema: match schema {
            SchemaNumber::One => Schema::One,
            SchemaNumber::Two => Schema::Two,
        },
        force,
    };
    if plan.out.is_none() {
        terminal.note("warning: without --out or ABLATE_OUT the model runs, but no records are written");
    }
    let summary = ablate::ablate(session, &plan)?;
    if json {
        return terminal.print_json(&summary);
    }
    terminal.note(&format!("Scored {} of {}.", counted(summary.targets, "token"), counted(summary.items, "item")));
    for (what, path) in [(summary.schema, summary.out), ("The route trace", summary.route_trace)] {
        path.inspect(|path| terminal.note(&format!("{what} is in {path}")));
    }
    Ok(())
}
