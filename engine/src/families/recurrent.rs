//! The parts that families with recurrent layers share.

use anyhow::{Result, ensure};

use super::decoder::Decoder;
use crate::architecture::{Columns, HeadOrder, MAX_TAPS, Norm, Recurrent, Scan, ScanShape, Update};
use crate::formats::Config;

/// The most values in the state of one layer. Qwen3.5's largest has 2^20, and Nemotron's 2^21.
const MAX_STATE: usize = 1 << 28;

impl ScanShape {
    /// Reads the sizes under these keys: the numbers of heads and of groups, the key size, and the number of taps.
    pub(super) fn from_config(config: &Config, keys: [&str; 4], value_size: usize) -> Result<Self> {
        let [heads, groups, key_size, taps] = keys.map(|key| config.size(key));
        let (heads, groups, key_size, taps) = (heads?, groups?, key_size?, taps?);
        ensure!(heads.is_multiple_of(groups), "{} ({heads}) is no multiple of {} ({groups})", keys[0], keys[1]);
        ensure!(taps <= MAX_TAPS, "{} is {taps}, but the limit is {MAX_TAPS}", keys[3]);
        ensure!(
            (heads * key_size).saturating_mul(value_size) <= MAX_STATE,
            "a recurrent layer's {heads} states of {key_size} by {value_size} are past the limit of {MAX_STATE} values"
        );
        Ok(Self { heads, groups, key_size, value_size, taps })
    }
}

/// The settings of a Mamba-2 mixer, whose keys each family spells differently.
#[derive(Clone, Copy)]
pub(super) struct Mamba {
    pub shape: ScanShape,
    pub projection_bias: bool,
    pub convolution_bias: bool,
    pub step_limits: Option<[f32; 2]>,
}

impl Decoder<'_> {
    /// Declares a scan with no bias on its convolution.
    pub fn scan(&mut self, layer: usize, module: &str, shape: ScanShape, inputs: Vec<Columns>, update: Update) -> Scan {
        let mut tensor = |name: &str, shape: &[usize]| self.tensor(layer, &format!("{module}.{name}"), shape);
        Scan {
            inputs,
            convolution: tensor("conv1d.weight", &[shape.channels(), 1, shape.taps]),
            convolution_bias: None,
            a_log: tensor("A_log", &[shape.heads]),
            holds_rates: false,
            dt_bias: tensor("dt_bias", &[shape.heads]),
            shape,
            head_order: HeadOrder::Consecutive,
            update,
        }
    }

    pub fn mamba(&mut self, layer: usize, module: &str, mamba: Mamba) -> Recurrent {
        let Mamba { shape, projection_bias, convolution_bias, step_limits } = mamba;
        let (name, hidden, inner) = (|part: &str| format!("{module}.{part}"), self.hidden, shape.value_width());
        let [gate, inputs] = Columns::split(0, [inner, shape.channels() + shape.heads]);
        let update = Update::Mamba {
            skip: self.tensor(layer, &name("D"), &[shape.heads]),
            step_limits: step_limits.unwrap_or([0.0, f32::INFINITY]),
        };
        Recurrent {
            in_projections: vec![self.linear(layer, &name("in_proj"), [gate.period, hidden], projection_bias)],
            scan: Scan {
                convolution_bias: convolution_bias
                    .then(|| self.tensor(layer, &name("conv1d.bias"), &[shape.channels()])),
                ..self.scan(layer, module, shape, vec![inputs], update)
            },
            gate,
            gates_before_norm: true,
            norm: Norm { size: inner / shape.groups, ..self.norm(layer, &[&name("norm")], inner) },
            out_proj: self.linear(layer, &name("out_proj"), [hidden, inner], projection_bias),
        }
    }
}
