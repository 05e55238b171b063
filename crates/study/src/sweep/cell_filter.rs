//! Shows the `ablate` probe only the contributions of the cells in hand.
//!
//! It subscribes to all, since its cells differ from pass to pass, and a GPU would send every one to the host.

use std::collections::BTreeSet;

use anyhow::Result;
use kengine_engine::{Access, Hooks, Matrix, Routing, Row, Scores, Site};
use kengine_host::ProbeSet;

pub(super) struct CellFilter<'a> {
    pub probes: &'a mut ProbeSet,
    /// Layer and expert.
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
