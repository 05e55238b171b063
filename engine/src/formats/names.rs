//! What the names of a checkpoint's tensors say about it.

use super::mxfp4;

/// The module that holds the multi-token prediction layers, where they do not follow the last layer.
pub(crate) const PREDICTION_MODULE: &str = "mtp.";

/// The suffix that compressed-tensors adds to the name of weights that are packed into words or bytes.
pub(crate) const PACKED_SUFFIX: &str = "_packed";

/// The modules of a multimodal checkpoint that turn images or sound into embeddings.
const TOWERS: [&str; 8] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "mm_projector",
    "multi_modal_projector",
    "vision_model",
    "vision_tower",
    "visual",
];

/// Where a language model's layers may lie, each with where its head then is. Families name them by the last pair.
const PREFIXES: [[&str; 2]; 4] = [
    ["model.language_model.", "lm_head."],
    ["language_model.model.", "language_model.lm_head."],
    ["backbone.", "lm_head."],
    ["model.", "lm_head."],
];

/// Kimi K2.5's text layers as they are published, and as transformers saves them.
const KIMI_LAYERS: [&str; 2] = ["language_model.model.layers.", "language_model.model.blocks."];

/// How a checkpoint stores its experts. No config says so, and it is inferred from the tensors' names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    PerExpert,
    /// A layer's experts share one tensor for gate and up, and one for down.
    Fused,
    /// The experts are fused, and quantised to MXFP4.
    Mxfp4,
    /// A layer's experts share three tensors: one each for gate, up and down.
    Stacked,
}

impl Layout {
    /// Tells the layout of safetensors. The layers for multi-token prediction may have another.
    pub fn of<'a>(names: impl Iterator<Item = &'a String> + Clone) -> Self {
        let has =
            |ending: &str| names.clone().any(|name| name.ends_with(ending) && !name.starts_with(PREDICTION_MODULE));
        match (has(".experts.gate_up_proj_blocks"), has(".experts.down_proj")) {
            (true, _) => Self::Mxfp4,
            (_, true) => Self::Fused,
            _ => Self::PerExpert,
        }
    }
}

/// Returns how the names that families give must change for this checkpoint, as pairs of an old and a new start. The
/// config cannot tell, since transformers keeps a multimodal model's names when it saves only its language model.
pub(crate) fn renamings<'a>(names: impl Iterator<Item = &'a String> + Clone) -> [[&'static str; 2]; 3] {
    let has = |start: &str| names.clone().any(|name| name.starts_with(start));
    let usual = PREFIXES[PREFIXES.len() - 1];
    let [layers, blocks] = KIMI_LAYERS;
    let has_layers = |prefix: &str| has(&format!("{prefix}layers.")) || (layers.starts_with(prefix) && has(blocks));
    let found = PREFIXES.into_iter().find(|[prefix, _]| has_layers(prefix)).unwrap_or(usual);
    [[usual[0], found[0]], [usual[1], found[1]], [layers, if has(blocks) { blocks } else { layers }]]
}

/// The vision or audio module that a tensor belongs to, if any.
pub(crate) fn tower_of(name: &str) -> Option<&'static str> {
    let (module, _) = name.strip_prefix("model.").unwrap_or(name).split_once('.')?;
    TOWERS.into_iter().find(|tower| *tower == module)
}

/// Whether a tensor says how a quantised engine rounds activations, or keys and values.
pub(crate) fn is_activation_scale(name: &str) -> bool {
    let kind = name.rsplit_once('.').and_then(|(_, own)| own.split_once('_'));
    matches!(
        kind,
        Some(("input" | "output" | "q" | "k" | "v", "scale" | "global_scale" | "zero_point") | ("k" | "v", "bias"))
    )
}

/// Returns the name of the weights that a tensor of quantisation belongs to. Any other name is its own owner.
pub(crate) fn owner_of(name: &str) -> String {
    match name.rsplit_once('.') {
        Some((module, own)) if own.starts_with("weight_") || is_activation_scale(name) => format!("{module}.weight"),
        _ => name.strip_suffix("_scale_inv").unwrap_or(name).replace(mxfp4::SCALES_SUFFIX, mxfp4::CODES_SUFFIX),
    }
}
