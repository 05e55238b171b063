//! The digest of a row, as the WIT defines it.

pub use crate::bindings::types::Digest;

pub fn digest(row: &[f32]) -> Digest {
    let mut digest = Digest { sum: 0.0, sq: 0.0, max: 0.0, hash: 2_166_136_261 };
    let mut largest_bits = 0;
    for &value in row {
        digest.sum += f64::from(value);
        digest.sq += f64::from(value) * f64::from(value);
        // Magnitudes order as their bits do, and this way a NaN wins instead of being skipped.
        largest_bits = largest_bits.max(value.abs().to_bits());
        for half in [value.to_bits() & 0xffff, value.to_bits() >> 16] {
            digest.hash = (digest.hash ^ half).wrapping_mul(16_777_619);
        }
    }
    Digest { max: f32::from_bits(largest_bits), ..digest }
}
