//! The built-in probes that do a sweep's work.

use std::collections::BTreeSet;

use anyhow::Result;
use kengine_host::Probe;
use kengine_store::ProbeRecord;
use kengine_store::plan::{Design, Mode};

use super::targets::Target;
use crate::ablation::{self, spell};
use crate::probes::OwnProbe;
use crate::{Cell, Session, gradients};

pub(super) struct SweepProbes {
    pub ablate: Probe,
    /// `expert-stats`, and for the gradient method `expert-gradients` after it.
    pub readers: Vec<Probe>,
}

impl SweepProbes {
    pub fn load(session: &Session, design: &Design, targets: &[Target]) -> Result<Self> {
        let cells: Vec<Cell> = targets.iter().flat_map(|target| target.0.iter().copied()).collect();
        let layers = BTreeSet::from_iter(cells.iter().map(|cell| cell.layer));
        let layers = ("layers", layers.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
        let mut options = vec![layers.clone(), ("mode", design.mode.to_string()), ("draws", design.draws.to_string())];
        options.extend((design.mode == Mode::Swap).then(|| ("swaps", spell(&cells, usize::MAX))));
        let mut readers = vec![OwnProbe { name: "expert-stats", options: vec![layers] }.load(session)?];
        readers.extend(design.is_estimate().then(|| gradients::probe(options).load(session)).transpose()?);
        Ok(Self { ablate: ablation::load_probe(session, Some(design.mode))?, readers })
    }

    pub fn expert_stats(&self) -> &[Probe] {
        &self.readers[..1]
    }

    pub fn record(&self) -> Result<Vec<ProbeRecord>> {
        [&self.ablate].into_iter().chain(&self.readers).map(ProbeRecord::new).collect()
    }
}
