//! The model that a job runs, and how it runs it.

use anyhow::{Result, ensure};
use jiff::civil::Date;
use kengine_base::setting::{BATCH_TOKENS, THREADS};
use kengine_engine::{Device, Precisions};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelPlan {
    /// A folder, a GGUF file, or a hub id with an optional `@REVISION`.
    pub name: String,
    pub precision: Precisions,
    pub device: Device,
    /// `None` asks for the fastest kernel of whichever machine runs the plan.
    pub kernel: Option<String>,
    /// `None` asks for all threads of whichever machine runs the plan.
    pub threads: Option<usize>,
    /// The most rows in one call of the forward pass.
    pub batch_tokens: usize,
    /// What the key-value caches in flight may take together. `None` goes by the free memory. The budget decides
    /// which items share a batch, and so the order of a probe's rows; a stored plan therefore has the one that it got.
    pub cache_bytes: Option<usize>,
    /// The day that a chat template sees.
    pub date: Date,
}

impl ModelPlan {
    pub const MAX_THREADS: usize = 1024;
    pub const MAX_BATCH_TOKENS: usize = 1 << 20;

    pub fn check(&self) -> Result<()> {
        let (threads, tokens) = (Self::MAX_THREADS, Self::MAX_BATCH_TOKENS);
        ensure!(
            self.threads.is_none_or(|count| (1..=threads).contains(&count)),
            "{THREADS} must be from 1 to {threads}"
        );
        ensure!((1..=tokens).contains(&self.batch_tokens), "{BATCH_TOKENS} must be from 1 to {tokens}");
        Ok(())
    }
}
