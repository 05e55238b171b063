//! Rotary position angles, computed once per batch on the host for every backend.

use anyhow::{Context, Result, ensure};

use crate::checkpoint::Config;
use crate::{Matrix, Row};

#[derive(Debug)]
pub(crate) struct Rope {
    frequencies: Vec<f32>,
}

impl Rope {
    pub fn from_config(config: &Config, head_size: usize) -> Result<Self> {
        ensure!(head_size.is_multiple_of(2), "the head size is {head_size}, but RoPE needs an even one");
        let mut theta = config.number_or("rope_theta", 10_000.0)?;
        config.allow_only_number("partial_rotary_factor", 1.0)?;
        // Published checkpoints say `rope_scaling`, which wins; transformers now saves the other.
        for key in ["rope_scaling", "rope_parameters"] {
            let Some(section) = config.section(key)? else { continue };
            let read_theta = || {
                section.allow_only("rope_type", &["default"])?;
                section.allow_only("type", &["default"])?;
                section.allow_only_number("partial_rotary_factor", 1.0)?;
                section.allow_only_keys(&["rope_type", "type", "rope_theta", "partial_rotary_factor"])?;
                section.number_or("rope_theta", theta)
            };
            theta = read_theta().context(key)?;
            break;
        }
        ensure!(theta > 0.0, "rope_theta is {theta}, but must be positive");

        // Each step rounds to f32 where transformers does.
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_size as f32;
            1.0 / libm::pow(theta.into(), exponent.into()) as f32
        };
        Ok(Self { frequencies: (0..head_size / 2).map(frequency).collect() })
    }

    /// For each row, the cosines of its angles and then their sines.
    pub fn rotations(&self, rows: &[Row]) -> Matrix {
        let pairs = self.frequencies.len();
        let mut rotations = Matrix::zeros(rows.len(), 2 * pairs);
        for (row, rotation) in rows.iter().zip(rotations.rows_mut()) {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                // libm gives the same bits on every platform, which the system's library does not.
                let (sine, cosine) = libm::sincos((row.position as f32 * frequency).into());
                rotation[pair] = cosine as f32;
                rotation[pairs + pair] = sine as f32;
            }
        }
        rotations
    }
}
