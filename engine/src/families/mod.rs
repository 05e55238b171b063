//! One file for each `model_type`, which says only what is special about it.

mod decoder;
mod deepseek_v3;
mod glm4_moe;
mod glm_moe_dsa;
mod gpt_oss;
mod granitemoe;
mod kolibri1;
mod llama;
mod mixtral;
mod olmoe;
mod qwen2_moe;
mod qwen3_moe;

use anyhow::{Result, bail};

use crate::architecture::Architecture;
use crate::formats::{Config, Layout};

type Describe = fn(&Config, Layout) -> Result<Architecture>;

const FAMILIES: &[(&str, Describe)] = &[
    ("deepseek_v3", deepseek_v3::describe),
    ("glm4_moe", glm4_moe::describe),
    ("glm_moe_dsa", glm_moe_dsa::describe),
    ("gpt_oss", gpt_oss::describe),
    ("granitemoe", granitemoe::describe),
    ("kolibri1", kolibri1::describe),
    ("llama", llama::describe),
    ("mixtral", mixtral::describe),
    ("olmoe", olmoe::describe),
    ("qwen2_moe", qwen2_moe::describe),
    ("qwen3_moe", qwen3_moe::describe),
];

pub(crate) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let model_type: String = config.required("model_type")?;
    let Some((_, describe)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<&str> = FAMILIES.iter().map(|(name, _)| *name).collect();
        bail!("model_type \"{model_type}\" is not a family that kengine runs ({})", known.join(", "));
    };
    describe(config, layout)
}
