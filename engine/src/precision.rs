//! The precision of each kind of operation's results. Weights stay as stored, and sums are always f32.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use kengine_base::spelt_as_text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    /// An operation rounds its output to bf16. A product with weights rounds its input too.
    Bf16,
    /// A product with weights rounds its input as llama.cpp does: to blocks of 8 bits for quantised weights, and to
    /// bf16 for weights in bf16. No output is rounded.
    Int8,
}

impl Precision {
    const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::Int8];

    fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }

    fn named(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|precision| precision.name() == name);
        known.with_context(|| format!("\"{name}\" is not f32, bf16 or int8"))
    }

    pub(crate) fn round(self, values: &mut [f32]) {
        if self == Self::Bf16 {
            values.iter_mut().for_each(|value| *value = f32::from_bits(bf16_bits(*value)));
        }
    }
}

/// Rounds to the nearest bf16, with ties to even, and returns it in the upper 16 bits. Unlike the `half` crate's
/// conversion, this one vectorises.
pub(crate) fn bf16_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { f32::NAN.to_bits() } else { bits + 0x7fff + ((bits >> 16) & 1) };
    rounded & 0xffff_0000
}

/// The kinds of operation whose precision can be set separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Residual,
    Norms,
    Attention,
    Router,
    Experts,
    Head,
}

impl Operation {
    pub const ALL: [Self; 6] = [Self::Residual, Self::Norms, Self::Attention, Self::Router, Self::Experts, Self::Head];

    pub fn name(self) -> &'static str {
        match self {
            Self::Residual => "residual",
            Self::Norms => "norms",
            Self::Attention => "attention",
            Self::Router => "router",
            Self::Experts => "experts",
            Self::Head => "head",
        }
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|kind| kind.name() == name);
        known.with_context(|| format!("\"{name}\" is not one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// A precision for each kind of operation. It is written as a precision and then any exceptions: `bf16,router=f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Precisions {
    /// The precision of the embedding, and of each addition to the residual stream.
    pub residual: Precision,
    pub norms: Precision,
    /// The precision of attention, including its projections and RoPE. The RoPE angles are always f32.
    pub attention: Precision,
    /// The precision of the router logits. Top-k and the routing weights are never rounded to bf16.
    pub router: Precision,
    pub experts: Precision,
    pub head: Precision,
}

impl Precisions {
    pub const F32: Self = Self::all(Precision::F32);

    pub const fn all(each: Precision) -> Self {
        Self { residual: each, norms: each, attention: each, router: each, experts: each, head: each }
    }

    pub fn uses(self, precision: Precision) -> bool {
        Operation::ALL.into_iter().any(|kind| self.of(kind) == precision)
    }

    pub fn of(mut self, kind: Operation) -> Precision {
        *self.of_mut(kind)
    }

    pub fn of_mut(&mut self, kind: Operation) -> &mut Precision {
        match kind {
            Operation::Residual => &mut self.residual,
            Operation::Norms => &mut self.norms,
            Operation::Attention => &mut self.attention,
            Operation::Router => &mut self.router,
            Operation::Experts => &mut self.experts,
            Operation::Head => &mut self.head,
        }
    }
}

impl FromStr for Precisions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let (mut precisions, mut seen) = (Self::all(Precision::named(parts.next().unwrap_or_default())?), Vec::new());
        for part in parts {
            let (kind, name) = part.split_once('=').with_context(|| format!("\"{part}\" is not KIND=PRECISION"))?;
            *precisions.of_mut(kind.parse()?) = Precision::named(name)?;
            ensure!(!seen.contains(&kind), "{kind} is given twice");
            seen.push(kind);
        }
        Ok(precisions)
    }
}

/// Each setting has one canonical spelling, in which the most common precision comes first.
impl fmt::Display for Precisions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = Operation::ALL.map(|kind| (kind.name(), self.of(kind)));
        let others = |usual: &Precision| kinds.iter().filter(|(_, precision)| precision != usual).count();
        let usual = Precision::ALL.into_iter().min_by_key(others).unwrap_or(Precision::F32);
        f.write_str(usual.name())?;
        let mut exceptions = kinds.into_iter().filter(|&(_, precision)| precision != usual);
        exceptions.try_for_each(|(kind, precision)| write!(f, ",{kind}={}", precision.name()))
    }
}

spelt_as_text!(Precisions);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_matches_the_half_crate() {
        for bits in (0..=0xffffu32).flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low))
        {
            let value = f32::from_bits(bits);
            let (got, expected) = (f32::from_bits(bf16_bits(value)), half::bf16::from_f32(value).to_f32());
            assert!(got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }

    #[test]
    fn every_setting_survives_its_spelling() {
        for choice in 0..3usize.pow(6) {
            let mut precisions = Precisions::F32;
            (0..)
                .zip(Operation::ALL)
                .for_each(|(digit, kind)| *precisions.of_mut(kind) = Precision::ALL[choice / 3usize.pow(digit) % 3]);
            assert_eq!(precisions.to_string().parse::<Precisions>().unwrap(), precisions);
        }
        let parsed: Precisions = "bf16, router=f32".parse().unwrap();
        assert_eq!(parsed, Precisions { router: Precision::F32, ..Precisions::all(Precision::Bf16) });
    }
}
