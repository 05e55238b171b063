//! A tensor as a line of vllm.cpp's stage log, which describes its values in bf16.

use recorded::decimals;

/// The layer and the tag that vllm.cpp gives a stage, if it logs it.
pub fn label(stage: &str, layer: Option<u32>) -> Option<(i64, &'static str)> {
    let tag = match stage {
        "embed" => return Some((-2, "emb")),
        "final_norm" => return Some((-1, "dnorm")),
        "attn_in" => "dhn",
        "attn_out" => "attn",
        "attn_post" => "attn_n",
        "moe_in" => "dh2",
        "moe_shared" => "moe_shared",
        "moe_out" => "moe",
        "moe_post" => "moe_n",
        _ => return None,
    };
    Some((layer?.into(), tag))
}

/// To the nearest, a tie going to the even one.
fn bf16_word(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

pub fn line(tag: &str, mut values: Vec<f32>) -> String {
    let (mut sum, mut sq, mut max, mut hash) = (0.0f64, 0.0f64, 0.0f32, 2_166_136_261u32);
    for value in &mut values {
        let word = bf16_word(*value);
        *value = f32::from_bits(word << 16);
        sum += f64::from(*value);
        sq += f64::from(*value) * f64::from(*value);
        max = max.max(value.abs());
        hash = (hash ^ word).wrapping_mul(16_777_619);
    }
    let (sum, max, first) = (decimals(&[sum], ""), decimals(&[max], ""), decimals(&values[..values.len().min(4)], " "));
    format!("{tag} sum={sum} sq={} hash={hash:08x} max={max} first=[{first}]", scientific(sq))
}

/// C's `%.6e`.
fn scientific(value: f64) -> String {
    let text = format!("{value:.6e}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}
