//! One file for each `model_type`, which says only what is special about it.

mod granitemoe;

use anyhow::{Result, bail};

use crate::architecture::Architecture;
use crate::checkpoint::Config;

type Describe = fn(&Config) -> Result<Architecture>;

const FAMILIES: &[(&str, Describe)] = &[("granitemoe", granitemoe::describe)];

pub(crate) fn describe(config: &Config) -> Result<Architecture> {
    let model_type: String = config.required("model_type")?;
    let Some((_, describe)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<&str> = FAMILIES.iter().map(|(name, _)| *name).collect();
        bail!("model_type \"{model_type}\" is not a family that kengine runs ({})", known.join(", "));
    };
    config.refuse("quantization_config")?;
    describe(config)
}
