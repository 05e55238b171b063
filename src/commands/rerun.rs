use std::path::PathBuf;

use anyhow::Result;
use kengine_base::{Reporter, counted};
use kengine_study::rerun::{self, Overrides};

use super::compare::findings::{list, paragraphs};
use super::{Context, Outcome, stored};
use crate::arguments::{FolderArguments, LimitArguments, kernel_from_environment};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a run, score, sweep, patch or record
    folder: PathBuf,
    /// Where the run's model is now [default: where it was]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    output: FolderArguments,
    #[command(flatten)]
    limits: LimitArguments,
}

pub fn run(
    Arguments { folder, model, output, limits }: Arguments,
    Context { session, terminal, invocation, .. }: &Context,
) -> Result<Outcome> {
    let earlier = stored::open(&folder)?;
    rerun::check(&earlier)?;
    stored::check_command(&earlier.record)?;
    terminal.note(&format!("Repeating the stored plan of: {}", kengine_store::shell_line(&earlier.record.command)));
    let overrides = Overrides { model, kernel: kernel_from_environment(), limits: limits.settle() };
    let summary = rerun::rerun(session, &earlier, &overrides, &output.destination(invocation))?;
    if output.json {
        terminal.print_json(&summary)?;
    } else {
        let files = counted(summary.files, "file");
        let finding = match summary.different.len() {
            0 => format!("The results are the same, in all {files}."),
            count => list(&format!("The results are DIFFERENT, in {count} of {files}:"), &summary.different),
        };
        let corrections = list("kengine has been corrected since that run, so that now:", &summary.corrections);
        terminal.print(&paragraphs(&[finding, corrections, list("Not as before:", &summary.changes)]));
        terminal.note_results(&summary.out);
    }
    Ok(Outcome::of_gate(summary.same))
}
