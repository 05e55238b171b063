//! Mixtral: routing weights that are always renormalised, though no key says so, and an optional sliding window.

use anyhow::Result;

use super::decoder::{Decoder, ExpertNames, Extras};
use crate::architecture::Architecture;
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) const NAMES: ExpertNames = ExpertNames { blocks: &["block_sparse_moe.", "mlp."], parts: ["w1", "w3", "w2"] };

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    let (heads, inner, window) = (config.heads()?, config.size("intermediate_size")?, config.window(None)?);
    let rule = RoutingRule::from_config(config, "num_local_experts", Gate::Softmax, true)?;
    let layer = |index: usize| {
        let attention = decoder.attention(index, heads, Extras { window, ..Extras::NONE });
        let moe = decoder.moe(index, NAMES, &rule, inner);
        decoder.layer(index, attention, moe)
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e6)?], 131_072)
}
