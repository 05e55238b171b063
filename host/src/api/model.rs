use anyhow::Result;

use crate::Value;
use crate::bindings::model;
use crate::state::State;

impl model::Host for State {
    fn fact(&mut self, key: String) -> Result<Option<Value>> {
        let info = &self.model()?.info;
        let integer = |value: usize| Value::Integer(value as i64);
        Ok(Some(match key.as_str() {
            "family" => Value::Text(info.family.clone()),
            "layers" => integer(info.layers),
            "expert-layers" => Value::Integers(info.expert_layers.iter().map(|&layer| layer as i64).collect()),
            "experts" => integer(info.experts),
            "top-k" => integer(info.top_k),
            "renormalises" => Value::Boolean(info.renormalises),
            "couples-experts" => Value::Boolean(info.couples_experts),
            "hidden-size" => integer(info.hidden_size),
            "vocab-size" => integer(info.vocab_size),
            "context-length" => integer(info.context_length),
            "stages" => Value::Texts(info.stages.iter().map(|stage| stage.name().into()).collect()),
            _ => return Ok(None),
        }))
    }

    fn logits(&mut self, rows: Vec<f32>) -> Result<Vec<f32>> {
        self.lens_logits(&rows)
    }

    fn token_text(&mut self, token: u32) -> Result<Option<String>> {
        Ok(self.model()?.tokenizer.as_ref().and_then(|tokenizer| tokenizer.token_text(token)))
    }
}
