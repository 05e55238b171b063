//! Activations, norms and the sums of a softmax.

use super::{LENGTHS, check, dot, random};
use crate::architecture::Activation;
use crate::cpu::Kernel;

#[test]
fn elementwise_kernels() {
    for &length in LENGTHS {
        let (first, second) = (random(1, length), random(2, length));
        let pairs = || first.iter().zip(&second).map(|(&first, &second)| (f64::from(first), f64::from(second)));
        check("dot", &[dot(&first, &second)], 1e-5, |kernel| vec![kernel.ordered_dot(&first, &second)]);

        let root = (dot(&first, &first) / length as f64 + 0.25).sqrt();
        check("norm", &pairs().map(|(value, weight)| value / root * weight).collect::<Vec<_>>(), 5e-7, |kernel| {
            let mut output = vec![0.0; length];
            kernel.rms_norm(&first, &second, 0.25, &mut output);
            output
        });

        // 128 reaches past where exp overflows.
        for scale in [1.0, 8.0, 128.0] {
            let expected: Vec<f64> =
                pairs().map(|(gate, up)| gate * scale / (1.0 + (-gate * scale).exp()) * up).collect();
            check("silu", &expected, 5e-7, |kernel| {
                let mut gate: Vec<f32> = first.iter().map(|value| value * scale as f32).collect();
                kernel.gate_times(Activation::Silu, &mut gate, &second);
                gate
            });

            let gelu =
                |x: f64| x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
            check("gelu", &pairs().map(|(gate, up)| gelu(gate * scale) * up).collect::<Vec<_>>(), 5e-7, |kernel| {
                let mut gate: Vec<f32> = first.iter().map(|value| value * scale as f32).collect();
                kernel.gate_times(Activation::Gelu, &mut gate, &second);
                gate
            });
            let capped: Vec<f64> = pairs().map(|(value, _)| 30.0 * (value * scale / 30.0).tanh()).collect();
            check("soft cap", &capped, 5e-7, |kernel| {
                let mut values: Vec<f32> = first.iter().map(|value| value * scale as f32).collect();
                kernel.soft_cap(&mut values, 30.0);
                values
            });

            let largest = pairs().map(|(score, _)| score).fold(f64::MIN, f64::max);
            let mut expected: Vec<f64> = pairs().map(|(score, _)| ((score - largest) * scale).exp()).collect();
            expected.push(expected.iter().sum());
            check("softmax", &expected, 5e-7, |kernel| {
                let mut scores = first.clone();
                let total = kernel.exponentiate(&mut scores, scale as f32, f32::NEG_INFINITY);
                [scores, vec![total]].concat()
            });
        }

        let (heads, rotation) = (random(3, 6 * length), [&first[..], &second[..]].concat());
        let turned = |at: usize| {
            let (cosine, sine, is_first) = (first[at % length], second[at % length], at % (2 * length) < length);
            let partner = if is_first { -heads[at + length] } else { heads[at - length] };
            dot(&[heads[at], partner], &[cosine, sine])
        };
        check("rotation", &(0..heads.len()).map(turned).collect::<Vec<_>>(), 5e-7, |kernel| {
            let mut heads = heads.clone();
            kernel.rotate(&mut heads, rotation.len(), &rotation);
            heads
        });
    }
}

#[test]
fn sums_over_a_vocabulary() {
    for (&length, spread) in LENGTHS.iter().flat_map(|length| [(length, 0.1), (length, 30.0), (length, 900.0)]) {
        let [logits, others] = [1, 2].map(|seed| random(seed, length).iter().map(|x| x * spread).collect::<Vec<_>>());
        let largest = f64::from(crate::largest(&logits));
        let shares = logits.iter().map(|&logit| (f64::from(logit) - largest).exp());
        let leads =
            shares.clone().zip(logits.iter().zip(&others)).map(|(p, (&a, &b))| p * (f64::from(a) - f64::from(b)));
        let expected = [(shares.sum::<f64>(), 1.0), (leads.sum(), f64::from(spread))];
        let compute =
            |kernel: Kernel| [kernel.sum_exp(&logits, largest), kernel.expected_difference(&logits, largest, &others)];
        for kernel in Kernel::available() {
            assert_eq!(compute(kernel), compute(Kernel::fastest()));
            for (got, (expected, scale)) in compute(kernel).into_iter().zip(expected) {
                assert!((got - expected).abs() <= 1e-15 * scale * length as f64, "{length}: {got}, {expected}");
            }
        }
    }
}
