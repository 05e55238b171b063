//! The model, precision and device with which kengine can run a recorded side again.

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::Kernel;
use kengine_recording::Run;
use kengine_store::plan::ModelPlan;

use crate::{LoadedModel, Session};

/// Returns the model that repeats `run`, or an error that says why kengine cannot repeat it. No weights are loaded if
/// one of `loaded` will serve. The first of `loaded` is the model that `explain` itself uses.
pub(super) fn recorded_model(session: &Session, run: &Run, loaded: &[&LoadedModel]) -> Result<LoadedModel> {
    let own_record = run.record.as_ref().filter(|record| record.kengine_version.is_some());
    let (Some(precision), Some(record)) = (run.rounding.and_then(|rounding| rounding.ours), own_record) else {
        bail!("another engine made it");
    };
    if let Some(probe) = record.probes.iter().find(|probe| probe.writes) {
        bail!("the probe {} changed it", probe.name);
    }
    ensure!(run.model.weights_fingerprint.is_some(), "it does not name its model");
    let same_weights = loaded.iter().find(|model| run.model.is_same_model(&model.record()));
    let named = loaded[0];
    let plan = ModelPlan {
        name: same_weights
            .map(|model| model.plan.name.clone())
            .or(run.model.locator())
            .context("it does not name its model")?,
        precision,
        latent_norm_eps: record.plan.as_ref().and_then(|plan| plan.model()?.latent_norm_eps),
        device: record.device.context("it does not name its device")?,
        kernel: record.kernel.clone().filter(|name| Kernel::named(name).is_ok()).or(named.plan.kernel.clone()),
        ..named.plan.clone()
    };
    if let Some(model) = loaded.iter().find_map(|model| model.serving(&plan)) {
        return Ok(model);
    }
    let model = LoadedModel::open(&plan, session.reporter(), session.cancel_token(), |_| Ok(()))
        .context("its model cannot be opened")?
        .0;
    ensure!(run.model.is_same_model(&model.record()), "{} is no longer the model that it was", plan.name);
    Ok(model)
}
