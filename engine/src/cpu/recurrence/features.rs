//! From a token's inputs to what its heads take: the convolution, the norms, the decays and the strengths.
//!
//! A token's features are its channels after all that, then each head's decay, and then each head's strength.

use std::f64::consts::{LN_2, SQRT_2};
use std::sync::Arc;

use crate::Matrix;
use crate::architecture::{Activation, Scan, ScanShape, Update};
use crate::cpu::kernels::{HeadInput, TILE};
use crate::cpu::{Cpu, Kernel, scale, sigmoid};
use crate::inventory::Weight;

/// Gated DeltaNet adds this to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

/// A scan with its small weights widened.
pub(crate) struct Scanner<'a> {
    pub kernel: Kernel,
    pub scan: &'a Scan,
    /// The convolution's weights, with a row for each tap. The last row is for the token's own position.
    pub taps: Matrix,
    pub bias: Vec<f32>,
    /// The logarithm of each head's decay for a step of 1.
    pub rates: Vec<f32>,
    pub dt_bias: Vec<f32>,
    /// Each head's factor on its own value, or an empty list.
    pub skip: Vec<f32>,
}

/// The inputs that a token's convolution reads.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    pub earlier: &'a [Arc<[f32]>],
    pub own: &'a [f32],
}

/// Computes `ln(1 + e^x)`. The logarithm is a series in f64, which the GPU's kernels repeat step by step.
fn softplus(x: f32) -> f32 {
    let grown = libm::expf(x);
    if x > 20.0 {
        return x;
    } else if grown <= 1e-8 || grown.is_nan() {
        return grown;
    }
    let sum = 1.0 + f64::from(grown);
    let biased_twos = (sum * SQRT_2).to_bits() >> 52;
    let near_one = sum / f64::from_bits(biased_twos << 52);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let series = (1..=13).rev().step_by(2).fold(0.0, |series, odd| series * (ratio * ratio) + 1.0 / f64::from(odd));
    ((biased_twos - 1023) as f64 * LN_2 + 2.0 * ratio * series) as f32
}

impl<'a> Scanner<'a> {
    pub fn new(cpu: &Cpu, scan: &'a Scan) -> Self {
        let (shape, widened) = (scan.shape, |weight: &Weight| cpu.weights(weight).to_f32());
        let (by_channel, mut taps) = (widened(&scan.convolution), Matrix::unfilled(shape.taps, shape.channels()));
        for (tap, row) in taps.rows_mut().enumerate() {
            row.iter_mut().zip(by_channel.chunks_exact(shape.taps)).for_each(|(to, channel)| *to = channel[tap]);
        }
        let rate = |stored: f32| if scan.holds_rates { stored } else { -libm::expf(stored) };
        Self {
            kernel: cpu.kernel,
            scan,
            taps,
            bias: scan.convolution_bias.as_ref().map_or_else(|| vec![0.0; shape.channels()], widened),
            rates: widened(&scan.a_log).into_iter().map(rate).collect(),
            dt_bias: widened(&scan.dt_bias),
            skip: if let Update::Mamba { skip, .. } = &scan.update { widened(skip) } else { Vec::new() },
        }
    }

    pub fn feature_width(&self) -> usize {
        self.scan.shape.channels() + 2 * self.scan.shape.heads
    }

    fn convolve(&self, Window { earlier, own }: Window, channels: &mut [f32]) {
        channels.copy_from_slice(&self.bias);
        let taps = self.taps.rows().skip(self.taps.row_count() - 1 - earlier.len());
        let inputs = earlier.iter().map(|input| &input[..]).chain([own]);
        taps.zip(inputs).for_each(|(tap, input)| self.kernel.add_tap(channels, tap, input));
    }

    /// The place of each query and key that is scaled to a fixed length, with that length.
    fn normalised(&self) -> impl Iterator<Item = (std::ops::Range<usize>, f32)> {
        let ScanShape { groups, key_size, .. } = self.scan.shape;
        let count = if matches!(self.scan.update, Update::Delta) { 2 * groups } else { 0 };
        let length = move |index: usize| if index < groups { 1.0 / (key_size as f32).sqrt() } else { 1.0 };
        (0..count).map(move |index| (index * key_size..(index + 1) * key_size, length(index)))
    }

    pub fn features(&self, window: Window, features: &mut [f32]) {
        let heads = self.scan.shape.heads;
        let (channels, gates) = features.split_at_mut(self.scan.shape.channels());
        self.convolve(window, channels);
        self.kernel.apply_silu(channels);
        for (place, length) in self.normalised() {
            let vector = &mut channels[place];
            scale(vector, length / (self.kernel.dot(vector, vector) + LENGTH_EPSILON).sqrt());
        }
        let inputs = &window.own[channels.len()..];
        for head in 0..heads {
            let step = softplus(inputs[head] + self.dt_bias[head]);
            let (step, strength) = match self.scan.update {
                Update::Delta => (step, sigmoid(inputs[heads + head])),
                Update::Mamba { step_limits: [low, high], .. } => (step.clamp(low, high), step.clamp(low, high)),
            };
            (gates[head], gates[heads + head]) = (libm::expf(self.rates[head] * step), strength);
        }
    }

    /// The adjoint of [`Self::features`], as far back as the convolution's output. In `gradient`, the channels become
    /// the gradient of that output, and what follows them becomes the gradient of the token's other inputs.
    pub fn features_back(&self, window: Window, features: &[f32], gradient: &mut [f32]) {
        let (count, heads) = (self.scan.shape.channels(), self.scan.shape.heads);
        let (by_channels, by_gates) = gradient.split_at_mut(count);
        let mut convolved = vec![0.0; count];
        self.convolve(window, &mut convolved);
        let mut activated = convolved.clone();
        self.kernel.apply_silu(&mut activated);
        for (place, length) in self.normalised() {
            let (vector, by_vector) = (&activated[place.clone()], &mut by_channels[place]);
            let square = self.kernel.dot(vector, vector) + LENGTH_EPSILON;
            let (along, factor) = (self.kernel.dot(by_vector, vector) / square, length / square.sqrt());
            by_vector
                .iter_mut()
                .zip(vector)
                .for_each(|(by_value, value)| *by_value = (*by_value - value * along) * factor);
        }
        self.kernel.gate_slopes(Activation::Silu, &mut convolved, by_channels);
        by_channels.copy_from_slice(&convolved);

        for head in 0..heads {
            let (decay, strength) = (features[count + head], features[count + heads + head]);
            let (input, by_strength) = (window.own[count + head] + self.dt_bias[head], by_gates[heads + head]);
            let through_decay = by_gates[head] * decay * self.rates[head];
            let by_step = match self.scan.update {
                Update::Delta => through_decay,
                Update::Mamba { .. } if strength == softplus(input) => through_decay + by_strength,
                // A step that was clamped does not follow its input.
                Update::Mamba { .. } => 0.0,
            };
            (by_gates[head], by_gates[heads + head]) =
                (by_step * sigmoid(input), by_strength * strength * (1.0 - strength));
        }
    }

    /// The places among a token's features of a head's query, of its key, and of one tile of its value.
    pub fn places(&self, head: usize, tile: usize) -> [std::ops::Range<usize>; 3] {
        let ([queries, keys, values], shape) = (self.scan.starts(), self.scan.shape);
        let of_group = |start: usize| {
            let first = start + self.scan.group_of(head) * shape.key_size;
            first..first + shape.key_size
        };
        let value = values + head * shape.value_size;
        [of_group(queries), of_group(keys), value + tile * TILE..value + shape.value_size.min((tile + 1) * TILE)]
    }

    pub fn head_input<'f>(&self, features: &'f [f32], head: usize, tile: usize) -> HeadInput<'f> {
        let ([query, key, part], shape) = (self.places(head, tile).map(|place| &features[place]), self.scan.shape);
        let (gates, mut value) = (&features[shape.channels()..], [0.0; TILE]);
        value[..part.len()].copy_from_slice(part);
        let corrects = matches!(self.scan.update, Update::Delta);
        HeadInput { query, key, value, decay: gates[head], strength: gates[shape.heads + head], corrects }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn softplus_is_within_two_units_of_the_last_place() {
        for x in (-4000..4000).map(|step| step as f32 * 0.0173) {
            let exact = f64::from(x).exp().ln_1p();
            assert!((f64::from(super::softplus(x)) / exact - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "{x}");
        }
    }
}
