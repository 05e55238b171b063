//! The floating-point precision that a recorded run computed in.

use anyhow::{Context, Result};
use kengine_engine::{Operation, Precision, Precisions};

/// A floating-point format. The variants are ordered from finest to coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    /// The gap between 1 and the next value.
    pub fn epsilon(self) -> f64 {
        match self {
            Self::F32 => f32::EPSILON.into(),
            Self::F16 => 1.0 / 1024.0,
            Self::Bf16 => 1.0 / 128.0,
        }
    }

    /// The gap between neighbouring values at this magnitude.
    pub fn ulp(self, magnitude: f32) -> f64 {
        let smallest_normal = if self == Self::F16 { 1.0 / 16384.0 } else { f32::MIN_POSITIVE };
        f64::from(f32::from_bits(magnitude.max(smallest_normal).to_bits() & 0x7f80_0000)) * self.epsilon()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// A set of precisions that kengine itself can run in.
    Ours(Precisions),
    F16,
}

impl Rounding {
    pub const BF16: Self = Self::Ours(Precisions::all(Precision::Bf16));

    pub fn parse(text: &str) -> Result<Self> {
        if text == Float::F16.name() {
            return Ok(Self::F16);
        }
        text.parse().map(Self::Ours).with_context(|| format!("the precision \"{text}\" is not f32, f16 or bf16"))
    }

    pub fn of(self, kind: Operation) -> Float {
        match self {
            Self::Ours(precisions) if precisions.of(kind) == Precision::F32 => Float::F32,
            Self::Ours(_) => Float::Bf16,
            Self::F16 => Float::F16,
        }
    }

    pub fn coarsest(self) -> Float {
        Operation::ALL.into_iter().map(|kind| self.of(kind)).fold(Float::F32, Float::max)
    }

    pub fn name(self) -> String {
        let Self::Ours(precisions) = self else { return Float::F16.name().into() };
        precisions.to_string()
    }
}
