//! Which figure counts for a cell that a sweep measured twice. The contrasts, `prune` and the report all ask here, so they
//! agree.

use serde::Deserialize;

use crate::plan::{Method, Scope};

/// How a row of a sweep's tables came by its figures. The fields have the names of the tables' columns.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Basis {
    pub method: Option<Method>,
    pub scope: Option<Scope>,
    /// The number of tokens that the ablation alters, and the number that were computed again.
    pub changed: Option<u64>,
    pub rerun: Option<u64>,
}

impl Basis {
    /// Whether the figures were scaled up from only some of the changed tokens.
    pub fn is_sample(self) -> bool {
        self.scope == Some(Scope::Token) && self.rerun < self.changed
    }

    pub fn is_estimate(self) -> bool {
        self.method == Some(Method::Gradient) || self.is_sample()
    }

    /// Whether `first`, a figure on this basis, gives way to `check`, which was measured exactly at sequence scope.
    ///
    /// An estimate always gives way. An exact figure at token scope gives way only to a larger one: the two scopes have
    /// different scales, and a check must not make an expert look safer than its unchecked neighbours.
    pub fn gives_way(self, first: Option<f64>, check: Option<f64>) -> bool {
        self.is_estimate() || first.is_none_or(|first| check.is_some_and(|check| check >= first || check.is_nan()))
    }
}
