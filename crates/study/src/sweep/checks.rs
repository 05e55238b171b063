//! Chooses the cells of a map that are measured again, exactly and at sequence scope.

use anyhow::Result;
use kengine_store::plan::Design;

use super::round::Round;
use super::{figures, summary};
use crate::statistics::{Draws, Use};

/// The fields are indices of targets.
pub(super) struct Checks {
    pub audited: Vec<usize>,
    /// The targets with the largest KL, strongest first.
    pub confirmed: Vec<usize>,
}

impl Checks {
    /// Chooses only the audited targets, which do not depend on any result.
    pub fn audit(design: &Design, targets: usize) -> Self {
        let audited = Draws::new(design.seed, Use::Audit, [0, 0]).subset(design.audit, targets);
        Self { audited: Vec::from_iter(audited), confirmed: Vec::new() }
    }

    /// Chooses all targets, once the main round has finished.
    pub fn after(main: &Round, design: &Design) -> Result<Self> {
        let total_kl = |target: usize| {
            let effects = main.effects.row(target)?;
            let total =
                effects.iter().map(|effect| effect.kl).sum::<f64>() * figures::sampling_weight(&effects, main.scope);
            Ok(effects.iter().any(|effect| effect.is_known(main.method)).then_some(total))
        };
        let candidates = if design.confirm > 0 { main.targets.len() } else { 0 };
        let totals: Vec<_> = (0..candidates).map(total_kl).collect::<Result<_>>()?;
        let confirmed = summary::largest(totals.into_iter(), design.confirm);
        Ok(Self { confirmed, ..Self::audit(design, main.targets.len()) })
    }

    /// Returns each target once, in the order of the ledger of confirmations.
    pub fn rows(&self) -> Vec<usize> {
        let further = self.confirmed.iter().filter(|target| self.audited.binary_search(target).is_err());
        self.audited.iter().chain(further).copied().collect()
    }
}
