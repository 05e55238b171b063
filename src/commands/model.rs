use anyhow::Result;
use kengine_base::{counted, printable};
use kengine_engine::Overview;
use kengine_study::inspect_model;

use super::{Context, Outcome};
use crate::arguments::DEFAULT_MODEL;
use crate::terminal::{columns, numbers};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a model's shapes, stages and memory needs without downloading its weights. Exits with 1 if kengine cannot run it
    Inspect {
        /// A folder, a GGUF file or a hub id [default: ibm-granite/granite-3.1-1b-a400m-instruct]
        #[arg(value_name = "MODEL", conflicts_with = "model")]
        name: Option<String>,
        /// The same, as in other commands
        #[arg(long)]
        model: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(
    Command::Inspect { name, model, json }: Command,
    Context { session, terminal, .. }: &Context,
) -> Result<Outcome> {
    let name = name.or(model).unwrap_or_else(|| DEFAULT_MODEL.into());
    let inspection = inspect_model(&name, session.reporter())?;
    match (&inspection.overview, &inspection.reason) {
        _ if json => terminal.print_json(&inspection)?,
        (Some(overview), _) => terminal.print(&format!("{} is supported.\n\n{}", printable(&name), describe(overview))),
        (_, reason) => {
            terminal.print(&printable(&format!("{name} is not supported. {}", reason.as_deref().unwrap_or_default())))
        }
    }
    Ok(if inspection.supported { Outcome::Success } else { Outcome::FailedGate })
}

fn describe(model: &Overview) -> String {
    let bytes = |count: usize| numbers::scaled(count, [" B", " kB", " MB", " GB", " TB"]);
    let parameters = |count: usize| numbers::scaled(count, ["", " thousand", " million", " billion", " trillion"]);
    let weights = match (model.weights_bytes, model.expert_bytes) {
        (None, _) => "of unknown size".into(),
        (Some(all), Some(experts @ 1..)) => format!("{}, of which {} are routed experts", bytes(all), bytes(experts)),
        (Some(all), _) => bytes(all),
    };
    let cache = model.cache_bytes_per_token;
    let states = model.recurrence.as_ref().map_or(String::new(), |layers| {
        let (states, history) = (bytes(layers.state_bytes), bytes(layers.history_bytes_per_token));
        format!(", and {states} of states for a sequence. A sweep keeps {history} more a token")
    });
    let facts = [
        ("family", printable(&model.family)),
        ("layers", format!("{}, {} with experts", model.layers, model.expert_layers.len())),
        ("experts", experts(model)),
        ("hidden size", model.hidden_size.to_string()),
        ("attention", mixers(model)),
        ("vocabulary", model.vocab_size.to_string()),
        ("context", model.context_length.to_string()),
        ("stages", model.stages.join(" ")),
        (
            "parameters",
            format!("{}, and {} for each token", parameters(model.parameters), parameters(model.active_parameters)),
        ),
        ("weights", weights + ". They are mapped, and need not fit in memory. On a GPU, all but the experts must fit"),
        ("cache", format!("{} a token, {} for 4096{states}", bytes(cache), bytes(cache.saturating_mul(4096)))),
    ];
    let towers = (!model.towers.is_empty()).then(|| ("skipped", model.towers.join(" ")));
    let facts: Vec<_> = facts.into_iter().chain(towers).map(|(name, fact)| [name.to_owned(), fact]).collect();
    let tensors = model.tensors.as_ref().map_or(
        "The weights are not here yet, so their tensors have not been checked.".into(),
        |groups| {
            let rows = groups.iter().map(|group| {
                let shape: Vec<String> = group.shape.iter().map(usize::to_string).collect();
                [group.name.clone(), shape.join(" x "), group.format.clone(), group.count.to_string()]
            });
            columns(
                &[["tensor", "shape", "format", "count"].map(str::to_owned)]
                    .into_iter()
                    .chain(rows)
                    .collect::<Vec<_>>(),
                "<<<>",
            )
        },
    );
    format!("{}\n\n{tensors}", columns(&facts, "<<"))
}

fn experts(model: &Overview) -> String {
    let Some(size) = model.expert_size else { return "none".into() };
    let parts = [
        Some(format!("top {} of {}, {size} wide", model.top_k, model.experts)),
        model.expert_latent_size.map(|size| format!("in a latent space of {size}")),
        (model.expert_groups > 1).then(|| format!("in {} groups", model.expert_groups)),
        Some(if model.renormalises { "renormalised" } else { "not renormalised" }.into()),
        model.shared_expert_size.map(|size| format!("and a shared one, {size} wide")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn mixers(model: &Overview) -> String {
    let Some(recurrence) = &model.recurrence else { return attention(model) };
    let (layers, heads) = (counted(recurrence.layers, "layer"), counted(recurrence.heads, "head"));
    let recurrent =
        format!("{} in {layers}, with {heads} of {} x {}", recurrence.kind, recurrence.key_size, recurrence.value_size);
    match model.attention_layers {
        0 => recurrent,
        layers => format!("{} in {}; {recurrent}", attention(model), counted(layers, "layer")),
    }
}

fn attention(model: &Overview) -> String {
    if model.attention_layers == 0 {
        return "none".into();
    }
    let keys =
        if model.latent_attention { "one latent key".into() } else { counted(model.key_value_heads, "key-value head") };
    let window =
        model.window.map(|size| format!(", a window of {size} in {}", counted(model.windowed_layers, "layer")));
    let others = model
        .full_layer_heads
        .map(|[count, size]| format!(", and {} of {size} in the rest", counted(count, "key-value head")));
    format!(
        "{} on {keys} of {}{}{}",
        counted(model.query_heads, "query head"),
        model.head_size,
        window.unwrap_or_default(),
        others.unwrap_or_default()
    )
}
