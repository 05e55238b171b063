//! The places where the forward pass lets a caller read or rewrite its values.

mod gradient;

use anyhow::{Result, bail};

pub use gradient::{Goal, Gradient, Loss, Variable};

use crate::{Matrix, Routing, Row, Scores};

/// A named tensor of the forward pass, in the order of computation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Embed,
    AttnIn,
    /// The positions that an indexer picks, ascending, with -1 in the places left over.
    AttnPicks,
    AttnOut,
    AttnPost,
    ResidMid,
    MoeIn,
    Router,
    MoeShared,
    MoeOut,
    MoePost,
    ResidOut,
    FinalNorm,
}

impl Stage {
    pub const ALL: [Self; 13] = [
        Self::Embed,
        Self::AttnIn,
        Self::AttnPicks,
        Self::AttnOut,
        Self::AttnPost,
        Self::ResidMid,
        Self::MoeIn,
        Self::Router,
        Self::MoeShared,
        Self::MoeOut,
        Self::MoePost,
        Self::ResidOut,
        Self::FinalNorm,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Embed => "embed",
            Self::AttnIn => "attn_in",
            Self::AttnPicks => "attn_picks",
            Self::AttnOut => "attn_out",
            Self::AttnPost => "attn_post",
            Self::ResidMid => "resid_mid",
            Self::MoeIn => "moe_in",
            Self::Router => "router",
            Self::MoeShared => "moe_shared",
            Self::MoeOut => "moe_out",
            Self::MoePost => "moe_post",
            Self::ResidOut => "resid_out",
            Self::FinalNorm => "final_norm",
        }
    }

    pub fn is_in_layer(self) -> bool {
        !matches!(self, Self::Embed | Self::FinalNorm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

/// A place in the forward pass where a hook can borrow a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Stage {
        stage: Stage,
        layer: Option<usize>,
    },
    /// One expert's weighted output, for the rows routed to it.
    Contribution {
        layer: usize,
        expert: usize,
    },
    Logits,
    /// The backward pass lends these, for reading only.
    Gradient {
        gradient: Gradient,
        layer: Option<usize>,
    },
}

/// An observer of the forward pass. An error stops the pass.
///
/// The values are lent by `&mut` even for reading, so that an implementor can move them into a
/// sandbox and back without a copy. It must put them back in the shape they came in.
pub trait Hooks: Send {
    /// Says whether the hooks want to read or write at a site. It is asked first, because a backend may have to fetch
    /// the matrix from a device.
    fn access(&self, _site: Site) -> Option<Access> {
        None
    }

    /// Receives the matrix at each site where [`Hooks::access`] is not `None`.
    fn matrix(&mut self, _site: Site, _rows: &[Row], _values: &mut Matrix) -> Result<()> {
        Ok(())
    }

    /// Receives the router's scores before top-k.
    fn scores(&mut self, _layer: usize, _rows: &[Row], _scores: &mut Scores) -> Result<()> {
        Ok(())
    }

    /// Receives the routing after top-k, before the experts run.
    fn routing(&mut self, _layer: usize, _rows: &[Row], _routing: &mut Routing) -> Result<()> {
        Ok(())
    }
}

/// Hooks that do nothing, for running the untouched model.
pub struct NoHooks;

impl Hooks for NoHooks {}

impl Scores {
    /// Chooses the top-k experts and their weights, calling the `scores` hook before and the `routing` hook after.
    /// `rows` has an entry for each row of the logits.
    pub fn route_with(mut self, hooks: &mut dyn Hooks, layer: usize, rows: &[Row]) -> Result<Routing> {
        hooks.scores(layer, rows, &mut self)?;
        let mut routing = self.route();
        let top_k = routing.top_k();
        if let Some(slot) = routing.slots().iter().position(Option::is_none) {
            bail!("in layer {layer}, at {}, the best groups have fewer than {top_k} experts left", rows[slot / top_k]);
        }
        hooks.routing(layer, rows, &mut routing)?;
        Ok(routing)
    }
}
