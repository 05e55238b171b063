//! The checkpoint, precision and device with which kengine can run a side again.

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::{Checkpoint, Identity};
use serde::Deserialize;

use crate::recording::{Rounding, Run};
use crate::subject::{ModelRecord, Subject};
use crate::{Device, Kernel, ModelSettings, Operation, Reporter};

#[derive(Clone)]
pub(super) struct Setup {
    /// The name is a path, so that opening it again asks no hub.
    pub settings: ModelSettings,
    identity: Identity,
}

impl Setup {
    pub fn of(subject: &Subject) -> Self {
        let settings = ModelSettings { name: subject.path.display().to_string(), ..subject.settings.clone() };
        Self { settings, identity: subject.identity.clone() }
    }

    /// The error says why kengine cannot repeat `run`. `model` is the one that the user named.
    pub fn recorded(run: &Run, model: &Subject, reporter: &dyn Reporter) -> Result<Self> {
        let record = &run.record;
        let (Some(Rounding::Ours(precisions)), true) = (run.rounding, record["kengine_version"].is_string()) else {
            bail!("another engine made it");
        };
        if let Some(probe) = record["probes"].as_array().into_iter().flatten().find(|probe| probe["writes"] == true) {
            bail!("the probe {} changed it", probe["name"].as_str().unwrap_or_default());
        }
        let wanted = ModelRecord::deserialize(&record["model"]).context("it does not name its model")?;
        let mut setup = Self::of(model);
        if !wanted.is_of(model) {
            let mut settings = ModelSettings { name: wanted.locator(), ..model.settings.clone() };
            settings.placement.device = Device::Cpu;
            let found = Subject::open(&settings, reporter).context("its model cannot be opened")?;
            ensure!(wanted.is_of(&found), "{} is no longer the model that it was", settings.name);
            setup = Self::of(&found);
        }
        let placement = &mut setup.settings.placement;
        placement.precisions = precisions;
        placement.device = record["device"].as_str().unwrap_or_default().parse().context("its device")?;
        placement.device.check()?;
        placement.kernel =
            record["kernel"].as_str().and_then(|name| Kernel::named(name).ok()).unwrap_or(placement.kernel);
        Ok(setup)
    }

    pub fn has_weights_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.identity, &other.identity);
        (&ours.config_sha256, &ours.weights_fingerprint) == (&theirs.config_sha256, &theirs.weights_fingerprint)
    }

    /// Whether [`Setup::open`] would give another model than with no kinds.
    pub fn is_changed_by(&self, donor: &Self, kinds: &[Operation]) -> bool {
        let [ours, theirs] = [self, donor].map(|setup| setup.settings.placement.precisions);
        kinds.iter().any(|&kind| !self.has_weights_of(donor) || ours.of(kind) != theirs.of(kind))
    }

    /// With the precision and the weights of `donor` for these kinds of operation.
    pub fn open(&self, donor: &Self, kinds: &[Operation], reporter: &dyn Reporter) -> Result<Subject> {
        let mut settings = self.settings.clone();
        for &kind in kinds {
            *settings.placement.precisions.of_mut(kind) = donor.settings.placement.precisions.of(kind);
        }
        Subject::open_edited(&settings, reporter, |checkpoint| {
            if kinds.is_empty() || self.has_weights_of(donor) {
                return Ok(checkpoint);
            }
            checkpoint.graft(Checkpoint::open(donor.settings.name.as_ref())?, kinds)
        })
    }
}
