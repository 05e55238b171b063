//! Shows the `ablate` probe only the contributions of the experts that are being ablated.
//!
//! The probe subscribes to every expert's contribution, since its cells differ from pass to pass. Without this filter a
//! GPU would copy all of them to the host.

use std::collections::BTreeSet;

use anyhow::Result;
use kengine_engine::{Access, Hooks, Matrix, Routing, Row, Scores, Site};
use kengine_host::ProbeSet;

pub(super) struct CellFilter<'a> {
    pub probes: &'a mut ProbeSet,
    /// The layer and the expert of each cell that is being ablated.
    pub cells: BTreeSet<(usize, usize)>,
}

impl Hooks for CellFilter<'_> {
    fn access(&self, site: Site) -> Option<Access> {
        match site {
            Site::Contribution { layer, expert } if !self.cells.contains(&(layer, expert)) => None,
            _ => self.probes.access(site),
        }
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
