//! The running probes of a job, as the engine's hooks.

use std::collections::BTreeSet;
use std::mem::take;

use anyhow::{Result, ensure};
use kengine_engine::{Access, Hooks, Loss, Matrix, Routing, Row, Scores, Site};

use crate::call::Call;
use crate::instance::Instance;
use crate::state::Lent;
use crate::subscriptions::Place;
use crate::{Discard, ModelView, Outputs, Pass, Probe};

/// Probes are called in the order given, and each sees the edits of those before it.
/// Dropping the set closes their outputs without calling them again.
pub struct ProbeSet(Vec<Instance>);

impl ProbeSet {
    /// Starts and configures a fresh instance of each probe.
    pub fn start<'a>(
        probes: impl IntoIterator<Item = &'a Probe>,
        model: &ModelView,
        mut outputs: impl FnMut(&Probe) -> Box<dyn Outputs>,
    ) -> Result<Self> {
        let set =
            Self(probes.into_iter().map(|probe| Instance::start(probe, model, outputs(probe))).collect::<Result<_>>()?);
        // The backward pass computes each layer again, without the probes.
        if let Some(writer) = set.0.iter().find(|instance| instance.subscriptions.writes_values()) {
            ensure!(
                set.losses().is_empty(),
                "gradients cannot be read beside the probe {}, which may rewrite values. Only the choice of experts \
                 may change",
                writer.name
            );
        }
        Ok(set)
    }

    /// Starts throwaway instances of those probes that can have one, and discards their outputs.
    pub fn rehearse(probes: &[Probe], model: &ModelView) -> Result<Self> {
        Self::start(probes.iter().filter(|probe| !probe.is_in_process()), model, |_| Box::new(Discard))
    }

    /// The losses whose gradients the probes have subscribed to.
    pub fn losses(&self) -> Vec<Loss> {
        BTreeSet::from_iter(self.0.iter().flat_map(|instance| instance.subscriptions.losses())).into_iter().collect()
    }

    pub fn begin_pass(&mut self, pass: &Pass) -> Result<()> {
        self.0.iter_mut().try_for_each(|instance| instance.pass(pass, &Call::BeginPass))
    }

    pub fn end_pass(&mut self, pass: &Pass) -> Result<()> {
        self.0.iter_mut().try_for_each(|instance| instance.pass(pass, &Call::EndPass))
    }

    /// What each has spent in its hooks so far, with the host's work for it.
    pub fn seconds(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|instance| instance.spent.as_secs_f64())
    }

    /// Takes out the probes from the place `first` on.
    pub fn split_off(&mut self, first: usize) -> Self {
        Self(self.0.split_off(first))
    }

    pub fn finish(mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(Instance::finish)
    }

    fn lend(&mut self, place: Place, rows: &[Row], lent: &mut Lent) -> Result<()> {
        self.0.iter_mut().try_for_each(|instance| instance.lend(place, rows, lent))
    }
}

/// Moves `$value` into a [`Lent`] for the probes, and back.
macro_rules! lend {
    ($set:ident, $place:expr, $rows:ident, $variant:ident($value:ident)) => {{
        let mut lent = Lent::$variant(take($value));
        let outcome = $set.lend($place, $rows, &mut lent);
        if let Lent::$variant(returned) = lent {
            *$value = returned;
        }
        outcome
    }};
}

impl Hooks for ProbeSet {
    fn access(&self, site: Site) -> Option<Access> {
        self.0.iter().filter_map(|instance| instance.subscriptions.access(site.into())).max()
    }

    fn matrix(&mut self, site: Site, rows: &[Row], values: &mut Matrix) -> Result<()> {
        lend!(self, site.into(), rows, Matrix(values))
    }

    fn scores(&mut self, layer: usize, rows: &[Row], scores: &mut Scores) -> Result<()> {
        lend!(self, Place::Scores { layer }, rows, Scores(scores))
    }

    fn routing(&mut self, layer: usize, rows: &[Row], routing: &mut Routing) -> Result<()> {
        lend!(self, Place::Routing { layer }, rows, Routing(routing))
    }
}
