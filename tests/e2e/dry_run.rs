//! `sweep --dry-run`.

use serde_json::json;

use crate::corpus::corpus;
use crate::fixtures::{assert_near, number};
use crate::scratch::Scratch;

/// The published shape of Qwen3-30B-A3B.
fn config_alone() -> Scratch {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "intermediate_size": 6144, "vocab_size": 151936, "norm_topk_prob": true,
        "max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    });
    let scratch = Scratch::new();
    scratch.write("qwen/config.json", config.to_string());
    scratch
}

#[test]
fn a_config_is_enough_for_either_method() {
    let scratch = config_alone();
    let forecast = |flags: &str| scratch.kengine(&format!("sweep --model qwen --dry-run {flags}")).summary();
    let (exact, gradient) = (forecast(""), forecast("--method gradient"));
    assert_eq!(json!([exact["cells"], exact["tokens"], exact["tokens_are"]]), json!([6144, 1_000_000, "assumed"]));
    // A cell runs the layers above it, which on average is a little over half of the model.
    assert!((3000.0..3600.0).contains(&number(&exact["passes"])), "{exact}");
    assert_eq!(json!([exact["gradient_passes"], gradient["gradient_passes"]]), json!([gradient["passes"], null]));

    let (attention, experts, head) = (2048 * 128 * (2 * 32 + 2 * 4), 8 * 3 * 2048 * 768 + 128 * 2048, 151_936 * 2048);
    let layers = 48.0 * f64::from(attention + experts);
    // The forward pass and the head's gradient, and then the layers once more and backwards for three losses.
    let products = layers + 2.0 * f64::from(head) + 4.0 * layers;
    assert_near(number(&gradient["flops"]) / (2e6 * products), 1.0, 1e-9, "flops");
    assert!(number(&gradient["memory_bytes"]) > 48.0 * 1024.0 * 2048.0 * 4.0 && number(&gradient["disk_bytes"]) > 1e9);

    scratch.write_lines("in.jsonl", &[json!({"text": "four".repeat(11)})]);
    let with_text = forecast("--input in.jsonl");
    assert_eq!(json!([with_text["tokens"], with_text["tokens_are"]]), json!([10, "estimated"]));
    // The 28 characters of "user: abcd assistant: abcde " make seven tokens, of which the last is not fed.
    scratch.write_lines(
        "in.jsonl",
        &[json!({"messages": [{"role": "user", "content": "abcd"}, {"role": "assistant", "content": "abcde"}]})],
    );
    assert_eq!(forecast("--input in.jsonl")["tokens"], 6);
    let printed = scratch.kengine("sweep --model qwen --dry-run --out out").succeeds().stdout;
    assert!(printed.contains("--method gradient would") && printed.contains("FLOPs"), "{printed}");
    assert!(!scratch.path("out").exists() && !scratch.path("kengine-runs").exists());
}

#[test]
fn the_forecast_is_the_cost_that_the_sweep_announces() {
    let (scratch, _) = corpus();
    for flags in ["--mode mask", "--scope token --confirm 3", "--method gradient --audit 4", "--proxies-only"] {
        let line = format!("sweep --input in.jsonl {flags}");
        let passes = number(&scratch.job(&format!("{line} --dry-run")).summary()["passes"]);
        let announced = scratch.job(&line).succeeds().stderr;
        assert!(announced.contains(&format!("cost of {passes:.1} plain runs")), "{passes} {announced}");
    }
}
