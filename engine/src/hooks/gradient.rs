//! The gradients that the backward pass can give, and their names as stages.

use std::fmt;

use super::Stage;

/// A sum over an item's scored positions, whose gradient the backward pass computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Loss {
    /// The NLL of the tokens that really follow.
    Gold,
    /// The difference between the logits of two tokens that are drawn from the model, scaled so that the mean of its
    /// squared change is twice the KL of that change, to second order.
    Draw(u8),
    /// The KL from a reference model to this one.
    Kl,
}

/// What a loss is differentiated by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variable {
    Stage(Stage),
    /// The routing weights, with a column for each expert. The gradient is NaN for an expert that did not run.
    Gates,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gradient {
    pub loss: Loss,
    pub by: Variable,
}

impl Gradient {
    /// Reads a name such as `grad.moe_out`, `grad.draw0.gates` or `grad.kl.attn_in`.
    pub fn named(name: &str) -> Option<Self> {
        let rest = name.strip_prefix("grad.")?;
        let (loss, variable) = match rest.split_once('.') {
            None => (Loss::Gold, rest),
            Some(("kl", variable)) => (Loss::Kl, variable),
            Some((draw, variable)) => (Loss::Draw(draw.strip_prefix("draw")?.parse().ok()?), variable),
        };
        let stages = Stage::ALL.into_iter().filter(|&stage| stage != Stage::AttnPicks).map(Variable::Stage);
        let by = stages.chain([Variable::Gates]).find(|by| by.name() == variable)?;
        Some(Self { loss, by }).filter(|gradient| gradient.to_string() == name)
    }
}

impl Variable {
    fn name(self) -> &'static str {
        match self {
            Self::Stage(stage) => stage.name(),
            Self::Gates => "gates",
        }
    }

    /// The stage that a layer has if and only if it has this variable.
    pub fn stage(self) -> Stage {
        match self {
            Self::Stage(stage) => stage,
            Self::Gates => Stage::Router,
        }
    }
}

impl fmt::Display for Gradient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.loss {
            Loss::Gold => write!(f, "grad.{}", self.by.name()),
            Loss::Draw(draw) => write!(f, "grad.draw{draw}.{}", self.by.name()),
            Loss::Kl => write!(f, "grad.kl.{}", self.by.name()),
        }
    }
}

/// What the losses need to know about one scored row.
pub struct Goal {
    /// The token that follows. Without one, the row has no part in any loss.
    pub gold: Option<u32>,
    /// Two uniform numbers from 0 to 1 for each draw, up to the last one among the losses.
    pub uniforms: Vec<[f64; 2]>,
    /// The reference model's logits. They are empty unless [`Loss::Kl`] is among the losses.
    pub reference: Vec<f32>,
}
