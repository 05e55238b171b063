//! What can be said of a model without reading or downloading its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::architecture::{Architecture, Heads, Layer, Linear, Mlp, Projections, Update};
use crate::inventory::Weight;
use crate::{Checkpoint, Description, Stage, cpu};

#[derive(Serialize)]
pub struct Overview {
    pub family: String,
    pub layers: usize,
    pub expert_layers: Vec<usize>,
    pub experts: usize,
    pub top_k: usize,
    pub expert_groups: usize,
    pub renormalises: bool,
    /// The intermediate size of a routed expert.
    pub expert_size: Option<usize>,
    /// The intermediate size of the shared expert.
    pub shared_expert_size: Option<usize>,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub context_length: usize,
    pub query_heads: usize,
    /// The number of key-value heads in the KV cache, which is 1 for MLA.
    pub key_value_heads: usize,
    pub head_size: usize,
    /// The key-value heads and the head size of the layers without a window, where they differ from the others'.
    #[serde(skip)]
    pub full_layer_heads: Option<[usize; 2]>,
    pub latent_attention: bool,
    pub window: Option<usize>,
    pub windowed_layers: usize,
    pub attention_layers: usize,
    pub recurrence: Option<Recurrence>,
    /// The width that the routed experts work in, if it is not the hidden size.
    pub expert_latent_size: Option<usize>,
    /// The vision and audio modules, which are not run. They are known only if the weights are on disk.
    pub towers: Vec<&'static str>,
    pub stages: Vec<&'static str>,
    pub parameters: usize,
    /// The number of parameters that one token is multiplied by.
    pub active_parameters: usize,
    /// For each layer, the number of those parameters from its start to the logits. One more entry is the head's alone.
    #[serde(skip)]
    pub active_from_layer: Vec<usize>,
    /// The number of parameters in one routed expert.
    #[serde(skip)]
    pub expert_parameters: usize,
    pub weights_bytes: Option<usize>,
    /// The size of the routed experts' weights, which need not stay in memory.
    pub expert_bytes: Option<usize>,
    /// The size of one token's keys and values in the CPU backend's KV cache, which is f32.
    pub cache_bytes_per_token: usize,
    /// The checkpoint's tensors, checked against the config. This is `None` unless the weights are on disk.
    pub tensors: Option<Vec<TensorGroup>>,
}

/// A model's recurrent layers.
#[derive(Serialize)]
pub struct Recurrence {
    pub kind: &'static str,
    pub layers: usize,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The size of a sequence's states, whatever its length.
    pub state_bytes: usize,
    /// What a sweep keeps for each token besides, so that it can return to any position.
    pub history_bytes_per_token: usize,
}

/// Tensors whose names differ only in their numbers. `name` shows each number as `N`.
#[derive(Serialize)]
pub struct TensorGroup {
    pub name: String,
    pub shape: Vec<usize>,
    pub format: String,
    pub count: usize,
}

impl Overview {
    pub fn of_checkpoint(path: &Path) -> Result<Self> {
        with_tensors(&Checkpoint::open(path)?)
    }

    pub fn of_description(description: &Description, weights_bytes: Option<usize>) -> Result<Self> {
        overview(&description.architecture, weights_bytes)
    }
}

fn overview(architecture: &Architecture, weights_bytes: Option<usize>) -> Result<Overview> {
    let Architecture { info, layers, tensors, .. } = architecture;
    let attentions = || layers.iter().filter_map(Layer::attention);
    let (attention, moe) = (attentions().next(), layers.iter().find_map(Layer::moe));
    let no_heads = Heads { queries: 0, key_values: 0, size: 0, value_size: 0, values_in_keys: false, scale: 0.0 };
    let heads = attention.map_or(no_heads, |attention| attention.heads);
    let latent_size =
        moe.and_then(|moe| moe.around_experts.projections().next()).map(|linear| linear.weight.rows.len());
    let inner =
        |expert: &Mlp, width: Option<usize>| tensors.size(&expert.down.weight) / width.unwrap_or(info.hidden_size);
    let recurrence = architecture.scans().next().map(|scan| Recurrence {
        kind: if matches!(scan.update, Update::Delta) { "Gated DeltaNet" } else { "Mamba-2" },
        layers: architecture.scans().count(),
        heads: scan.shape.heads,
        key_size: scan.shape.key_size,
        value_size: scan.shape.value_size,
        state_bytes: architecture.scans().map(cpu::state_bytes).sum(),
        history_bytes_per_token: architecture.scans().map(cpu::history_bytes_per_token).sum(),
    });
    // A head that may be tied counts once, until the tensors say otherwise.
    let is_tied = |tensor: usize| tensor == architecture.head.weight.tensor && tensors.specs[tensor].names.len() > 1;
    let sizes = tensors.specs.iter().enumerate().filter(|&(index, _)| !is_tied(index));
    Ok(Overview {
        family: info.family.clone(),
        layers: info.layers,
        expert_layers: info.expert_layers.clone(),
        experts: info.experts,
        top_k: info.top_k,
        expert_groups: info.expert_groups,
        renormalises: info.renormalises,
        expert_size: moe.map(|moe| inner(&moe.experts.get(0), latent_size)),
        shared_expert_size: moe.and_then(|moe| moe.shared.as_ref()).map(|shared| inner(shared, None)),
        hidden_size: info.hidden_size,
        vocab_size: info.vocab_size,
        context_length: info.context_length,
        query_heads: heads.queries,
        key_value_heads: heads.key_values,
        head_size: heads.size,
        full_layer_heads: attentions()
            .map(|attention| [attention.heads.key_values, attention.heads.size])
            .find(|&own| own != [heads.key_values, heads.size]),
        latent_attention: attention.is_some_and(|attention| matches!(attention.projections, Projections::Latent(_))),
        window: attentions().find_map(|attention| attention.window),
        windowed_layers: attentions().filter(|attention| attention.window.is_some()).count(),
        attention_layers: attentions().count(),
        recurrence,
        expert_latent_size: latent_size,
        towers: Vec::new(),
        stages: info.stages.iter().copied().map(Stage::name).collect(),
        parameters: sizes.map(|(_, spec)| spec.shape.iter().product::<usize>()).sum(),
        active_parameters: architecture.weights_per_token(0),
        active_from_layer: (0..=info.layers).map(|layer| architecture.weights_per_token(layer)).collect(),
        expert_parameters: moe
            .map_or(0, |moe| moe.experts.get(0).parts().into_iter().map(|part| tensors.size(&part.weight)).sum()),
        weights_bytes,
        expert_bytes: None,
        cache_bytes_per_token: architecture.cached_heads().map(cpu::cache_bytes_per_token).sum(),
        tensors: None,
    })
}

fn with_tensors(checkpoint: &Checkpoint) -> Result<Overview> {
    let Checkpoint { architecture, tensors, .. } = checkpoint;
    let (mut groups, mut seen, mut parameters) = (BTreeMap::new(), BTreeSet::new(), 0);
    for (spec, tensor) in architecture.tensors.specs.iter().zip(tensors).filter(|(_, tensor)| seen.insert(&tensor.name))
    {
        let parts: Vec<&str> = tensor.name.split('.').map(|part| part.parse::<usize>().map_or(part, |_| "N")).collect();
        *groups.entry((parts.join("."), spec.shape.clone(), tensor.format_name())).or_insert(0) += 1;
        parameters += spec.shape.iter().product::<usize>();
    }
    let bytes = |Linear { weight: Weight { tensor, rows }, .. }: &Linear| {
        tensors[*tensor].all().slice(rows.clone()).bytes().len()
    };
    let moes = architecture.layers.iter().filter_map(Layer::moe);
    let experts = moes.flat_map(|moe| (0..moe.rule.experts).map(|expert| moe.experts.get(expert)));
    Ok(Overview {
        parameters,
        towers: checkpoint.towers(),
        expert_bytes: Some(experts.map(|expert| expert.parts().into_iter().map(bytes).sum::<usize>()).sum()),
        tensors: Some(
            groups
                .into_iter()
                .map(|((name, shape, format), count)| TensorGroup { name, shape, format, count })
                .collect(),
        ),
        ..overview(architecture, Some(checkpoint.identity().weights_bytes))?
    })
}
