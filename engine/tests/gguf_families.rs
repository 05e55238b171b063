//! Each family as llama.cpp's converter writes it, against the model that was converted.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kengine_base::CancelToken;
use kengine_engine::{
    Access, Batch, BatchRow, Cache, Checkpoint, Context, Device, Goal, Hooks, Kernel, Loss, Matrix, Model, NoHooks,
    Placement, Precisions, Row, Site,
};
use safetensors::SafeTensors;
use serde::Deserialize;

#[derive(Deserialize)]
struct Facts {
    input_ids: Vec<u32>,
    /// The positions whose logits transformers kept.
    positions: Vec<usize>,
}

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(path)
}

fn file_of(name: &str) -> PathBuf {
    fixture(&format!("models/gguf-families/{name}.gguf"))
}

fn facts() -> Facts {
    serde_json::from_slice(&fs::read(fixture("expected/gguf_families.json")).unwrap()).unwrap()
}

fn load(path: &Path) -> Box<dyn Model> {
    let placement = Placement { device: Device::Cpu, kernel: Kernel::fastest(), threads: 2, batch_tokens: 512 };
    placement.load(&Checkpoint::open(path).unwrap(), &CancelToken::default()).unwrap()
}

fn batch(tokens: &[u32], cache: &Cache) -> Batch {
    let row = |(position, &token)| BatchRow {
        row: Row { pass: 0, item: 0, position, token },
        context: Context::Extend(cache.id()),
        wants_logits: true,
    };
    Batch::new((0..).zip(tokens).map(row).collect(), Precisions::F32)
}

/// The largest difference between two lists of one length. It is NaN unless they have NaN in the same places.
fn largest_difference(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let pairs = got.iter().zip(expected).filter(|(got, expected)| !(got.is_nan() && expected.is_nan()));
    pairs.map(|(got, expected)| (got - expected).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

#[test]
fn every_family_gives_the_logits_of_transformers() {
    let (facts, bytes) = (facts(), fs::read(fixture("expected/gguf_families.safetensors")).unwrap());
    let (tensors, mut wrong) = (SafeTensors::deserialize(&bytes).unwrap(), Vec::new());
    assert_eq!(tensors.len(), fixture("models/gguf-families").read_dir().unwrap().count());
    for (name, expected) in tensors.iter() {
        let (model, mut rows) = (load(&file_of(name)), Vec::new());
        let cache = model.open_cache();
        let outcome = model.forward(batch(&facts.input_ids, &cache), &mut NoHooks, &mut |_, logits| {
            rows.extend(logits.to_host()?.rows().map(<[f32]>::to_vec));
            Ok(())
        });
        outcome.unwrap();
        let got: Vec<f32> = facts.positions.iter().flat_map(|&position| rows[position].clone()).collect();
        let expected: Vec<f32> = expected.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let error = largest_difference(&got, &expected);
        println!("{name}: {error:e}");
        wrong.extend((error.is_nan() || error > 1e-4).then_some((name, error)));
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[derive(Default)]
struct Gradients(Vec<f32>);

impl Hooks for Gradients {
    fn access(&self, site: Site) -> Option<Access> {
        matches!(site, Site::Gradient { .. }).then_some(Access::Read)
    }

    fn matrix(&mut self, _: Site, _: &[Row], values: &mut Matrix) -> Result<()> {
        self.0.extend(values.values());
        Ok(())
    }
}

fn gradients(path: &Path) -> Vec<f32> {
    let (model, mut gradients) = (load(path), Gradients::default());
    let (cache, tokens) = (model.open_cache(), facts().input_ids);
    let goal = |&row: &usize| Goal { gold: Some(tokens[row + 1]), uniforms: Vec::new(), reference: Vec::new() };
    let goals = &mut |rows: &[usize], _: &_| Ok(rows.iter().map(goal).collect());
    model.differentiate(batch(&tokens[..20], &cache), &[Loss::Gold], &mut gradients, goals).unwrap();
    gradients.0
}

/// These files hold the weights of the folders of the same names, whose gradients are tested against transformers.
#[test]
fn tensors_that_the_converter_splits_or_reorders_give_the_gradients_of_the_original() {
    for name in ["gemma4", "glm4_moe_lite", "gpt_oss", "llama", "qwen3_5_moe"] {
        let (original, copy) = (fixture("models").join(name), tempfile::tempdir().unwrap());
        fs::copy(original.join("model.safetensors"), copy.path().join("model.safetensors")).unwrap();
        // GGUF has no key for gpt-oss's limit.
        let config = fs::read_to_string(original.join("config.json")).unwrap();
        fs::write(copy.path().join("config.json"), config.replace("\"swiglu_limit\"", "\"unread\"")).unwrap();
        let (got, expected) = (gradients(&file_of(name)), gradients(copy.path()));
        let largest = expected.iter().map(|value| value.abs()).fold(0.0, f32::max);
        let error = largest_difference(&got, &expected);
        assert!(largest > 0.1 && error < 1e-4 * largest, "{name}: {error} of {largest}");
    }
}

/// A key with the type and the value that follow it in a header.
fn entry(key: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [key.as_bytes(), &kind.to_le_bytes(), value].concat()
}

#[test]
fn a_setting_that_is_not_implemented_is_refused() {
    let number = |key: &str, values: [u32; 2]| values.map(|value| entry(key, 4, &value.to_le_bytes()));
    let flag = |key: &str, values: [bool; 2]| values.map(|value| entry(key, 7, &[value.into()]));
    let text = |texts: [&str; 2]| texts.map(|text| text.as_bytes().to_vec());
    let folder = tempfile::tempdir().unwrap();
    for (name, [old, new], cause) in [
        ("kimi_k2", number("expert_gating_func", [2, 4]), "deepseek2.expert_gating_func is 4"),
        ("kimi_k2", number("attention.value_length", [11, 12]), "deepseek2.attention.value_length is 12"),
        ("kimi_k2", text(["yarn_log_multiplier", "yarn_log_multiplied"]), "yarn_log_multiplied is set"),
        ("glm4_moe", number("expert_gating_func", [2, 1]), "glm4moe.expert_gating_func is 1"),
        ("glm4_moe", number("nextn_predict_layers", [1, 4]), "leaves no layer"),
        ("gemma4", number("shared_kv_layers", [0, 2]), "shared_kv_layers is 2"),
        ("gemma4", number("rope.dimension_count_swa", [6, 4]), "dimension_count_swa is 4"),
        ("gemma4", text(["rope_freqs", "rope_other"]), "rope_freqs.weight is missing"),
        ("gpt_oss", text(["gpt-oss.attention.sliding", "another.attention.sliding"]), "sliding_window is missing"),
        ("granitemoehybrid", flag("rope.scaling.finetuned", [false, true]), "finetuned is true"),
        ("qwen3_5_moe", number("ssm.inner_size", [30, 31]), "ssm.inner_size is no multiple"),
        ("qwen3_5_moe", text(["general.type", "prism.rotate"]), "prism.rotate is set"),
    ] {
        let mut bytes = fs::read(file_of(name)).unwrap();
        let at = bytes.windows(old.len()).position(|window| window == old).expect(cause);
        bytes[at..][..new.len()].copy_from_slice(&new);
        let path = folder.path().join("edited.gguf");
        fs::write(&path, bytes).unwrap();
        let error = format!("{:#}", Checkpoint::open(&path).err().expect(cause));
        assert!(error.contains(cause), "{name}: {error}");
    }
}
