//! The precision that a recorded run computed in.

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

/// The types that a KV cache may have, each with the size of its steps relative to a typical value.
const CACHES: [(&str, f64); 10] = [
    ("f32", 0.0),
    ("f16", 1.0 / 1024.0),
    ("bf16", 1.0 / 128.0),
    ("q8_0", 1.0 / 64.0),
    ("q5_0", 1.0 / 8.0),
    ("q5_1", 1.0 / 8.0),
    ("fp8", 1.0 / 16.0),
    ("q4_0", 1.0 / 4.0),
    ("q4_1", 1.0 / 4.0),
    ("iq4_nl", 1.0 / 4.0),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rounding {
    /// The precisions, if kengine itself can run in them. `None` is f16.
    pub ours: Option<Precisions>,
    /// The KV cache's type, if the run declares one.
    cache: Option<(&'static str, f64)>,
}

impl Rounding {
    pub const BF16: Self = Self { ours: Some(Precisions::all(Precision::Bf16)), cache: None };

    pub fn parse(text: &str, cache: Option<&str>) -> Result<Self> {
        let ours = (text != Float::F16.name())
            .then(|| text.parse())
            .transpose()
            .with_context(|| format!("the precision \"{text}\" is not f32, f16, bf16 or int8"))?;
        let known = |name: &str| {
            let found = CACHES.into_iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
            found.with_context(|| {
                format!("the kv_cache \"{name}\" is not one of {}", CACHES.map(|(own, _)| own).join(", "))
            })
        };
        Ok(Self { ours, cache: cache.map(known).transpose()? })
    }

    /// The format of an operation's results.
    pub fn of(self, kind: Operation) -> Float {
        match self.ours.map(|precisions| precisions.of(kind)) {
            Some(Precision::F32 | Precision::Int8) => Float::F32,
            Some(Precision::Bf16) => Float::Bf16,
            None => Float::F16,
        }
    }

    pub fn is_int8(self, kind: Operation) -> bool {
        self.ours.is_some_and(|precisions| precisions.of(kind) == Precision::Int8)
    }

    /// Whether it has int8 products or a KV cache of its own type.
    pub fn is_quantised(self) -> bool {
        self.cache.is_some() || Operation::ALL.into_iter().any(|kind| self.is_int8(kind))
    }

    pub fn cache_epsilon(self) -> f64 {
        self.cache.map_or(0.0, |(_, epsilon)| epsilon)
    }

    /// The format in whose ULPs differences are counted. Steps of 8 bits are about as large as those of bf16.
    pub fn coarsest(self) -> Float {
        let of_cache = [Float::F32, Float::F16].into_iter().find(|float| self.cache_epsilon() <= float.epsilon());
        let of_kind = |kind| if self.is_int8(kind) { Float::Bf16 } else { self.of(kind) };
        Operation::ALL.into_iter().map(of_kind).fold(of_cache.unwrap_or(Float::Bf16), Float::max)
    }

    pub fn name(self) -> String {
        let own = self.ours.map_or(Float::F16.name().into(), |precisions| precisions.to_string());
        self.cache.map_or(own.clone(), |(cache, _)| format!("{own} with a KV cache in {cache}"))
    }
}
