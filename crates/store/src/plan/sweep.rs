//! What a sweep ablates, and how.

use std::fmt;

use anyhow::{Result, ensure};
use kengine_base::setting::{AUDIT, CONFIRM, DRAWS, METHOD, MODE, RANDOM_SETS, REPLACEMENT, SAMPLES, SCOPE, TOGETHER};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Zero,
    RouteAround,
    Swap,
    Mask,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// The expert is ablated at every position at once.
    Sequence,
    /// The expert is ablated at one token at a time, while the tokens before that one stay untouched.
    Token,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The model runs again for each ablation.
    #[default]
    Exact,
    /// All effects are estimated at once, from a few backward passes.
    Gradient,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// All that decides a sweep's numbers, besides the model and the corpus.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Design {
    pub mode: Mode,
    pub scope: Scope,
    /// The layers to sweep. This and `experts` are lists such as `0-3,7`, and `None` means all.
    pub layers: Option<String>,
    pub experts: Option<String>,
    /// The expert that a swap runs in place of the ablated one. `None` draws one for each cell.
    pub replacement: Option<usize>,
    /// The most tokens to recompute for each target, at token scope.
    pub samples: Option<usize>,
    /// How many of the strongest cells to measure again, exactly and at sequence scope.
    pub confirm: usize,
    /// Cells such as `3:7,5:1` to ablate at once, instead of making a map.
    pub together: Option<String>,
    pub random_sets: usize,
    pub proxies_only: bool,
    pub seed: u64,
    #[serde(default)]
    pub method: Method,
    /// The gradient method's number of backward passes with drawn tokens.
    #[serde(default)]
    pub draws: usize,
    /// How many randomly chosen cells to measure exactly, as a check on the gradient method.
    #[serde(default)]
    pub audit: usize,
    /// The number of random sets that are also matched to `together` in routing frequency.
    #[serde(default)]
    pub matched_sets: usize,
}

impl Design {
    pub const MAX_RANDOM_SETS: usize = 10_000;
    pub const DEFAULT_DRAWS: usize = 2;
    pub const MAX_DRAWS: usize = 256;

    pub fn has_map_of_effects(&self) -> bool {
        self.together.is_none() && !self.proxies_only
    }

    pub fn is_estimate(&self) -> bool {
        self.method == Method::Gradient
    }

    pub fn check(&self) -> Result<()> {
        let is_token = self.scope == Scope::Token;
        ensure!(is_token || self.samples.is_none(), "{SAMPLES} needs {SCOPE} token");
        if self.is_estimate() {
            ensure!(!is_token, "{METHOD} gradient estimates sequence scope, so it takes no {SCOPE} token");
            ensure!(self.together.is_none(), "{METHOD} gradient estimates single cells: measure {TOGETHER} exactly");
            ensure!(!self.proxies_only, "proxies alone take no {METHOD}");
            ensure!(self.draws <= Self::MAX_DRAWS, "{DRAWS} must be at most {}", Self::MAX_DRAWS);
        } else {
            ensure!(is_token || self.confirm == 0, "{CONFIRM} needs {SCOPE} token or {METHOD} gradient");
            ensure!(self.audit == 0, "{AUDIT} needs {METHOD} gradient");
            ensure!(self.draws == 0, "{DRAWS} needs {METHOD} gradient");
        }
        ensure!(self.mode == Mode::Swap || self.replacement.is_none(), "{REPLACEMENT} needs {MODE} swap");
        ensure!(self.samples != Some(0), "{SAMPLES} must be 1 or more");
        let sets = self.random_sets.max(self.matched_sets);
        ensure!(sets <= Self::MAX_RANDOM_SETS, "{RANDOM_SETS} must be at most {}", Self::MAX_RANDOM_SETS);
        ensure!(self.together.is_none() || self.confirm == 0, "{TOGETHER} makes no map, so it has no cells to confirm");
        let ablates = is_token || self.together.is_some() || self.mode != Mode::Zero;
        ensure!(!(self.proxies_only && ablates), "proxies alone take no {MODE}, {SCOPE} or {TOGETHER}");
        Ok(())
    }
}
