//! vllm.cpp's goldens: greedy tokens, and a few of the last logits.

use anyhow::{Context, Result, ensure};
use kengine_engine::top;
use kengine_store::Lines;
use serde::{Deserialize, Serialize};
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value as Json, json};

use crate::{Run, Source, Walk};

const TOP_K: usize = 8;
const MAX_MIB: usize = 64;

#[derive(Deserialize)]
struct Goldens {
    prompts: Vec<Golden>,
}

#[derive(Deserialize, Serialize)]
pub struct Golden {
    prompt: Option<String>,
    input_ids: Vec<u32>,
    generated_ids: Vec<u32>,
    final_logits: Option<FinalLogits>,
}

#[derive(Deserialize, Serialize)]
struct FinalLogits {
    topk_ids: Vec<u32>,
    topk_logits: Vec<f64>,
    logits_sum: Option<f64>,
    abs_sum: Option<f64>,
}

pub(crate) fn read(lines: Lines) -> Result<Run> {
    let text = lines.whole_text(MAX_MIB)?;
    let goldens: Goldens = serde_json::from_str(&text)
        .context("it is not valid goldens, whose numbers are all finite (for a recording, name its folder)")?;
    ensure!(!goldens.prompts.is_empty(), "it holds no prompts");
    let walk = |Golden { prompt, input_ids, generated_ids, final_logits }| {
        let (ids, logits) = final_logits.map(|best| (best.topk_ids, best.topk_logits)).unwrap_or_default();
        ensure!(ids.len() == logits.len(), "it has {} topk_ids and {} topk_logits", ids.len(), logits.len());
        let id = prompt.filter(|text| !text.is_empty()).map(Json::from);
        Ok(Walk {
            final_logits: ids.into_iter().zip(logits).collect(),
            ..Walk::new(id, input_ids, Some(generated_ids), None)?
        })
    };
    let numbered = |(item, golden)| Ok((item, walk(golden).with_context(|| format!("prompt {item}"))?));
    let walks = goldens.prompts.into_iter().enumerate().map(numbered).collect::<Result<_>>()?;
    Ok(Run { walks, ..Run::new(Source::Goldens) })
}

impl Golden {
    /// `logits` are those from which the last token of `generated` was chosen.
    pub fn new(text: String, prompt: &[u32], generated: &[u32], logits: &[f32]) -> Self {
        let rounded = |value: f64| format!("{value:.4}").parse().unwrap_or(value);
        let wide = || logits.iter().copied().map(f64::from);
        let (topk_logits, topk_ids) =
            top(logits, TOP_K).into_iter().map(|(logit, id)| (rounded(logit.into()), id)).unzip();
        let (logits_sum, abs_sum) = (Some(rounded(wide().sum())), Some(rounded(wide().map(f64::abs).sum())));
        Self {
            prompt: Some(text),
            input_ids: prompt.to_vec(),
            generated_ids: generated.to_vec(),
            final_logits: Some(FinalLogits { topk_ids, topk_logits, logits_sum, abs_sum }),
        }
    }
}

/// Serialises goldens exactly as Python's `json.dump` does with an indent of one.
pub fn spell(model: &str, provenance: &str, prompts: &[Golden]) -> Result<String> {
    let first = prompts.first().context("there are no prompts")?;
    let goldens = json!({
        "model": model,
        "seed": 0,
        "max_new_tokens": first.generated_ids.len(),
        "top_k": first.final_logits.as_ref().map(|best| best.topk_ids.len()),
        "decode": "greedy",
        "provenance": provenance,
        "prompts": prompts,
    });
    let mut bytes = Vec::new();
    goldens.serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(b" ")))?;
    let ascii = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(String::from_utf8(bytes)?.encode_utf16().map(ascii).collect::<String>() + "\n")
}
