use anyhow::{Result, bail};
use kengine_base::printable;
use kengine_store::plan::{InputSource, PatchPlan, Plan};
use kengine_study::patch::{self, PatchRow, Strong, Summary};
use serde_json::json;

use super::Context;
use crate::arguments::{FolderArguments, InputArguments, ModelArguments, OutputArguments};
use crate::terminal::columns;
use crate::terminal::numbers::{NOT_MEASURED, figure};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to patch: stages such as resid_out, attn_out and moe_out, or `experts` for each expert's weighted term
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "resid_out")]
    sites: Vec<String>,
    /// The layers to patch, such as 3,10-12 [default: all that have the site]
    #[arg(long, value_name = "LIST")]
    layers: Option<String>,
    /// The prompt's positions to patch, from 0. -1 is the last [default: all that are aligned with the donor]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    positions: Option<String>,
    /// The experts to patch in each layer [default: each that the prompt or the donor chose there]
    #[arg(long, value_name = "LIST")]
    experts: Option<String>,
    /// Patch the positions all at once, and not each alone
    #[arg(long)]
    together: bool,
    /// With --prompt: the text whose values are patched in
    #[arg(long, value_name = "TEXT", requires_all = ["prompt", "target", "contrast"], allow_hyphen_values = true)]
    donor: Option<String>,
    /// With --prompt: the metric is the logit of this text's first token, less that of --contrast
    #[arg(long, value_name = "TEXT", requires = "donor", allow_hyphen_values = true)]
    target: Option<String>,
    /// With --prompt: the text that --target is compared with
    #[arg(long, value_name = "TEXT", requires = "donor", allow_hyphen_values = true)]
    contrast: Option<String>,
    /// The seed of --shuffle
    #[arg(long, value_name = "N", default_value_t = 0, requires = "shuffle")]
    seed: u64,
    #[command(flatten)]
    items: InputArguments,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    output: OutputArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.output.folder.clone()
    }

    pub fn settle(self) -> Result<PatchPlan> {
        let Self { sites, layers, positions, experts, together, donor, target, contrast, seed, items, model, output } =
            self;
        let mut input = items.settle(seed);
        match (&input.sources[0].contents, donor) {
            (InputSource::Prompt(prompt), Some(donor)) => {
                let items = vec![json!({"prompt": prompt, "donor": donor, "target": target, "contrast": contrast})];
                input.sources[0].contents = InputSource::Values { name: "--prompt".into(), items };
            }
            (InputSource::Prompt(_) | InputSource::Example(_), _) => {
                bail!("there is nothing to patch: give --input, or --prompt with --donor, --target and --contrast")
            }
            _ => {}
        }
        Ok(PatchPlan {
            model: model.settle(),
            input,
            format: output.format(),
            sites,
            layers,
            positions,
            experts,
            together,
        })
    }
}

pub fn run(arguments: Arguments, context @ Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    let folder = arguments.folder();
    if arguments.items.show_tokens {
        return super::tokens::show(&Plan::Patch(arguments.settle()?), folder.json, context);
    }
    let summary = patch::patch(session, &arguments.settle()?, &folder.destination(invocation))?;
    if folder.json {
        return terminal.print_json(&summary);
    }
    terminal.print(&describe(&summary));
    terminal.note_results(&summary.out);
    Ok(())
}

fn describe(
    Summary { items, patches, unchanged, prompt_metric, donor_metric, first_tokens, strongest, .. }: &Summary,
) -> String {
    let mean = if *items > 1 { format!(", as means over {items} items") } else { String::new() };
    let metric = match first_tokens {
        Some([target, contrast]) if *items == 1 => {
            format!("The logit of \"{}\" less that of \"{}\"", printable(target), printable(contrast))
        }
        _ => "The target's logit less the contrast's".into(),
    };
    let opening = format!(
        "{metric} is {} after the prompt and {} after the donor{mean}.\n\
         {unchanged} of the {patches} patches changed no value.",
        figure(*prompt_metric),
        figure(*donor_metric)
    );
    if strongest.is_empty() {
        return opening;
    }
    let number = |value: Option<usize>| value.map_or(NOT_MEASURED.into(), |value| value.to_string());
    let mut rows =
        vec![["item", "site", "layer", "expert", "position", "token", "metric", "recovered"].map(str::to_owned)];
    for Strong { patch: PatchRow { item, layer, stage, expert, position, metric, recovered, .. }, token } in strongest {
        let token = token.as_ref().map_or(String::new(), |text| format!("\"{}\"", printable(text)));
        let [layer, expert, position] = [*layer, *expert, *position].map(number);
        rows.push([
            item.to_string(),
            (*stage).into(),
            layer,
            expert,
            position,
            token,
            figure(*metric),
            figure(*recovered),
        ]);
    }
    format!(
        "{opening}\n\nThe strongest, where 0 is the prompt's metric and 1 the donor's:\n{}",
        columns(&rows, "><>>><>>")
    )
}
