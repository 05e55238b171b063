//! Translates a GGUF file to the config and the names of transformers, so that each family is described only once.
//!
//! The file's metadata becomes a config, the family describes that, and the description then gets the file's tensor
//! names and the forms in which llama.cpp's converter stores them.

mod dialects;
mod forms;
mod metadata;
mod names;
mod settings;

use anyhow::Result;

use dialects::Dialect;
use metadata::Metadata;

use crate::architecture::Architecture;
use crate::families;
use crate::formats::gguf::Header;
use crate::formats::{Config, Layout};

/// Describes a GGUF model, with its tensors under the names that they have in the file.
pub(crate) fn describe(header: &Header) -> Result<(Config, Architecture)> {
    let name: String = header.metadata.required("general.architecture")?;
    let (dialect, file) = (Dialect::named(&name)?, Metadata::new(header, &name));
    let config = (dialect.settings)(&file, settings::common(&file, dialect)?)?;
    file.refuse_unread_keys()?;

    let has = |part: &str| header.tensors.iter().any(|tensor| tensor.name.contains(part));
    let layout = match (has(".ffn_gate_up_exps."), has(".ffn_gate.0.")) {
        // gpt-oss's own fused layout is not the one that this name stands for.
        (true, _) if dialect.family != "gpt_oss" => Layout::Fused,
        (_, true) => Layout::PerExpert,
        _ => Layout::Stacked,
    };
    let mut architecture = families::describe(&config, layout)?;
    names::translate(&mut architecture.tensors, dialect.post_attention_layernorm)?;
    architecture.tensors.prediction_layers = file.prediction_layers()?.map(|layer| format!("blk.{layer}.")).collect();
    // A file leaves out only the head of a tied model, and a file that has a head is not tied.
    architecture.tensors.specs[architecture.embedding.tensor].names.truncate(1);
    if file.has("output.weight") {
        architecture.tensors.specs[architecture.head.weight.tensor].names.truncate(1);
    }
    dialect.forms.iter().for_each(|adopt| adopt(&mut architecture, &file));
    Ok((config, architecture))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::Checkpoint;
    use crate::inventory::Role;

    #[test]
    fn the_tensors_that_run_over_experts_are_stacked_and_no_others() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models/gguf-families");
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let architecture = Checkpoint::open(&path).unwrap().architecture;
            for spec in &architecture.tensors.specs {
                let name = &spec.names[0];
                let parts = ["_exps.", ".exp_probs_b.", ".ffn_gate_inp.weight", ".ffn_gate_inp.bias"];
                if parts.iter().any(|part| name.contains(part)) {
                    let layer = name.split('.').nth(1).unwrap().parse().unwrap();
                    assert_eq!(spec.role, Role::Stacked { layer }, "{path:?}: {name}");
                    assert_eq!(spec.shape[0], architecture.info.experts, "{path:?}: {name}");
                } else {
                    assert_eq!(spec.role, Role::Common, "{path:?}: {name}");
                }
            }
        }
    }
}
