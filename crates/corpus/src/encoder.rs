//! The parts of a model that are needed to read items: its sizes, its tokenizer and its chat template.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use kengine_engine::{ChatTemplate, Checkpoint, ModelInfo, Tokenizer};
use kengine_store::plan::ModelPlan;
use serde_json::Value as Json;

pub struct Encoder<'a> {
    plan: &'a ModelPlan,
    checkpoint: &'a Checkpoint,
    tokenizer: Option<&'a Tokenizer>,
    /// The chat template is read on first use, so that a template that we cannot parse stops only the jobs that need
    /// it.
    template: OnceCell<Option<ChatTemplate>>,
}

impl<'a> Encoder<'a> {
    pub fn new(plan: &'a ModelPlan, checkpoint: &'a Checkpoint, tokenizer: Option<&'a Tokenizer>) -> Self {
        Self { plan, checkpoint, tokenizer, template: OnceCell::new() }
    }

    pub(crate) fn info(&self) -> &ModelInfo {
        self.checkpoint.info()
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        let lack = || self.checkpoint.text().instead_of_tokenizer();
        self.tokenizer.with_context(|| format!("{} has {}, so it takes only input_ids", self.plan.name, lack()))
    }

    pub(crate) fn template(&self) -> Result<Option<&ChatTemplate>> {
        if let Some(template) = self.template.get() {
            return Ok(template.as_ref());
        }
        let template = self.checkpoint.text().template(self.plan.date)?;
        Ok(self.template.get_or_init(|| template).as_ref())
    }

    /// Applies the chat template. With `open_answer`, the text ends where the assistant's next message begins.
    pub(crate) fn render_chat(&self, messages: &[Json], open_answer: bool) -> Result<String> {
        self.template()?
            .with_context(|| format!("{} has no chat template", self.plan.name))?
            .render(messages, open_answer)
    }
}
