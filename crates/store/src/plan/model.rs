//! The model that a job runs, and how it runs it.

use anyhow::{Result, ensure};
use jiff::civil::Date;
use kengine_base::setting::{BATCH_TOKENS, LATENT_NORM_EPS, THREADS};
use kengine_engine::{Device, Precisions};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelPlan {
    /// The model's folder, its GGUF file, or its hub id with an optional `@REVISION`.
    pub name: String,
    pub precision: Precisions,
    pub device: Device,
    /// The CPU kernel. `None` asks for the fastest kernel of whichever machine runs the plan.
    pub kernel: Option<String>,
    /// The number of threads. `None` asks for all threads of whichever machine runs the plan.
    pub threads: Option<usize>,
    /// The most rows in one call of the forward pass.
    pub batch_tokens: usize,
    /// The memory budget for all KV caches in flight. `None` derives it from the free memory. The budget decides which
    /// items share a batch, and so the order of a probe's rows; a stored plan therefore has the budget that the run
    /// got.
    pub cache_bytes: Option<usize>,
    /// The date that a chat template is given as today's.
    pub date: Date,
    /// The epsilon of the norms inside latent attention. `None` asks for the one that transformers uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latent_norm_eps: Option<f32>,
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
        ensure!(
            self.latent_norm_eps.is_none_or(|epsilon| (0.0..=1.0).contains(&epsilon)),
            "{LATENT_NORM_EPS} must be from 0 to 1"
        );
        Ok(())
    }
}
