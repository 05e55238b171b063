//! The parts of a model that are needed to read items: its sizes, its tokenizer and its chat template.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use kengine_engine::{ChatTemplate, ModelInfo, TextSource, Tokenizer};
use kengine_store::plan::ModelPlan;

pub struct Encoder<'a> {
    pub(crate) plan: &'a ModelPlan,
    pub info: &'a ModelInfo,
    pub(crate) text: &'a TextSource,
    tokenizer: Option<&'a Tokenizer>,
    /// The chat template is read on first use, so that a template that we cannot parse stops only the jobs that need
    /// it.
    template: OnceCell<Option<ChatTemplate>>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        plan: &'a ModelPlan,
        info: &'a ModelInfo,
        text: &'a TextSource,
        tokenizer: Option<&'a Tokenizer>,
    ) -> Self {
        Self { plan, info, text, tokenizer, template: OnceCell::new() }
    }

    /// Gives the encoder a stand-in for the chat template, if the model has none.
    pub fn with_some_template(self) -> Result<Self> {
        if self.template_if_any()?.is_some() {
            return Ok(self);
        }
        Ok(Self { template: Some(ChatTemplate::stand_in()?).into(), ..self })
    }

    pub fn tokenizer(&self) -> Result<&'a Tokenizer> {
        let lack = || self.text.instead_of_tokenizer();
        self.tokenizer.with_context(|| format!("{} has {}, so it takes only input_ids", self.plan.name, lack()))
    }

    /// The special tokens before and after a plain text. With `add_bos`, they begin with one BOS.
    pub(crate) fn frame(&self, add_bos: bool) -> Result<[Vec<u32>; 2]> {
        let tokenizer = self.tokenizer()?;
        let [mut before, after] = tokenizer.frame()?;
        if add_bos {
            let bos =
                tokenizer.bos().with_context(|| format!("the tokenizer of {} names no BOS to add", self.plan.name))?;
            if !before.contains(&bos) {
                before.insert(0, bos);
            }
        }
        Ok([before, after])
    }

    pub(crate) fn template_if_any(&self) -> Result<Option<&ChatTemplate>> {
        if let Some(template) = self.template.get() {
            return Ok(template.as_ref());
        }
        let template = self.text.template(self.plan.date)?;
        Ok(self.template.get_or_init(|| template).as_ref())
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template_if_any()?.with_context(|| format!("{} has no chat template", self.plan.name))
    }
}
