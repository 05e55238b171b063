//! Shows probes only the sites at which they have work.
//!
//! A probe whose place differs from pass to pass subscribes everywhere. Without this filter a GPU would copy all those
//! values to the host.

use anyhow::Result;
use kengine_engine::{Access, Hooks, Matrix, Routing, Row, Scores, Site};
use kengine_host::ProbeSet;

pub(crate) struct SiteFilter<'a, F> {
    pub probes: &'a mut ProbeSet,
    pub admits: F,
}

impl<F: Fn(Site) -> bool + Send> Hooks for SiteFilter<'_, F> {
    fn access(&self, site: Site) -> Option<Access> {
        if (self.admits)(site) { self.probes.access(site) } else { None }
    }

    fn matrix(&mut self, site: Site, rows: &[Row], values: &mut Matrix) -> Result<()> {
        self.probes.matrix(site, rows, values)
    }

    fn scores(&mut self, layer: usize, rows: &[Row], scores: &mut Scores) -> Result<()> {
        self.probes.scores(layer, rows, scores)
    }

    fn routing(&mut self, layer: usize, rows: &[Row], routing: &mut Routing) -> Result<()> {
        self.probes.routing(layer, rows, routing)
    }
}
