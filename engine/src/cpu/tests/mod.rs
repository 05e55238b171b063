//! Every kernel against a naive loop in f64, at and around each block edge, and against the others bit for bit.

mod attention;
mod elementwise;
mod products;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::Kernel;
use crate::Matrix;

/// Miri runs these tests for instruction sets that the CPU lacks, and has time for only a few sizes.
const LENGTHS: &[usize] = if cfg!(miri) { &[19] } else { &[1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 130] };

/// Returns seeded values from -1 to 1.
fn random(seed: usize, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    (0..count).map(|_| random.next_u32() as f32 / (1u32 << 31) as f32 - 1.0).collect()
}

fn random_matrix(seed: usize, rows: usize, width: usize) -> Matrix {
    Matrix::from_rows(width, random(seed, rows * width).chunks(width))
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}

/// `tolerance` is relative for values above 1.
fn check(case: &str, expected: &[f64], tolerance: f64, compute: impl Fn(Kernel) -> Vec<f32>) {
    let mut first_bits = None;
    for kernel in Kernel::available() {
        let (values, name) = (compute(kernel), kernel.name());
        assert_eq!(values.len(), expected.len(), "{case}, {name}");
        for (index, (&value, expected)) in values.iter().zip(expected).enumerate() {
            let error = (f64::from(value) - expected).abs();
            assert!(
                error <= tolerance * expected.abs().max(1.0),
                "{case}, {name}: [{index}] is {value}, not {expected}"
            );
        }
        let bits: Vec<u32> = values.iter().map(|value| value.to_bits()).collect();
        assert!(*first_bits.get_or_insert(bits.clone()) == bits, "{case}: {name} gives other bits");
    }
}

#[test]
#[cfg(miri)]
fn miri_emulates_every_kernel() {
    assert_eq!(Kernel::available().len(), 3);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn arm_has_its_own_kernel() {
    assert_eq!(Kernel::fastest().name(), "neon");
}
