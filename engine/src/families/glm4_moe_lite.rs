//! GLM-4.7-Flash: DeepSeek-V3 with other defaults.

use anyhow::Result;

use super::decoder::Decoder;
use super::deepseek_v3::{routing_rule, sparse_layers, with_latent_attention};
use crate::architecture::{Architecture, Sparsity};
use crate::formats::{Config, Layout};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let decoder = Decoder::new(config, layout, 1e-5)?;
    let (rule, is_sparse) = (routing_rule(config, 1.8, [1, 1])?, sparse_layers(&decoder, config, 1)?);
    with_latent_attention(decoder, config, &rule, &is_sparse, 202_752, |_, _| Ok(Sparsity::None))
}
