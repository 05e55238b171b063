use anyhow::{Context, Result, ensure};
use kengine_engine::{Access, Gradient, ModelInfo};
use wasmtime::component::Resource;

use crate::bindings::host::{HostSetup, Setup};
use crate::bindings::types;
use crate::state::State;
use crate::subscriptions::Place;
use crate::{Hook, Value};

/// A refusal goes back to the probe, which may have another way.
type Answer = Result<Result<(), String>>;

/// The listed ids, each once, or all of them.
fn ids(what: &str, listed: Option<Vec<u32>>, count: usize) -> Result<Vec<usize>> {
    let mut ids: Vec<usize> =
        listed.map_or_else(|| (0..count).collect(), |ids| ids.into_iter().map(|id| id as usize).collect());
    ids.sort_unstable();
    ids.dedup();
    if let Some(id) = ids.last() {
        ensure!(count > 0, "the model has no {what}s");
        ensure!(*id < count, "{what} {id} does not exist: the model has {what}s 0 to {}", count - 1);
    }
    Ok(ids)
}

fn expert_layers(info: &ModelInfo, listed: Option<Vec<u32>>) -> Result<Vec<usize>> {
    if listed.is_none() {
        return Ok(info.expert_layers.clone());
    }
    let layers = ids("layer", listed, info.layers)?;
    for layer in &layers {
        ensure!(info.expert_layers.contains(layer), "layer {layer} has no experts");
    }
    Ok(layers)
}

impl State {
    fn subscribe(
        &mut self,
        hook: Hook,
        access: types::Access,
        places: impl FnOnce(&ModelInfo) -> Result<Vec<Place>>,
    ) -> Answer {
        let access = Access::from(access);
        if self.settings.manifest.hooks.get(&hook).is_none_or(|&declared| declared < access) {
            let verb = if access == Access::Write { "writes" } else { "reads" };
            return Ok(Err(format!("its manifest does not say that it {verb} the {} hook", hook.name())));
        }
        let places = places(&self.model()?.info).map_err(|error| error.to_string());
        Ok(places.map(|places| places.into_iter().for_each(|place| self.subscriptions.add(place, access))))
    }
}

impl HostSetup for State {
    fn get_option(&mut self, _: Resource<Setup>, name: String) -> Result<Option<Value>> {
        Ok(self.settings.value(&name, None)?.cloned())
    }

    fn varies(&mut self, _: Resource<Setup>, name: String) -> Result<bool> {
        Ok(self.settings.varying.contains(&self.settings.manifest.option(&name)?.name))
    }

    fn read_file(&mut self, _: Resource<Setup>, name: String) -> Result<Option<Vec<u8>>> {
        Ok(self.settings.files.get(&self.settings.manifest.option(&name)?.name).map(|bytes| bytes.to_vec()))
    }

    fn subscribe_passes(&mut self, _: Resource<Setup>) -> Answer {
        self.subscribe(Hook::Pass, types::Access::Read, |_| Ok(vec![Place::Passes]))
    }

    fn subscribe_scores(&mut self, _: Resource<Setup>, layers: Option<Vec<u32>>, access: types::Access) -> Answer {
        self.subscribe(Hook::Scores, access, |info| {
            Ok(expert_layers(info, layers)?.into_iter().map(|layer| Place::Scores { layer }).collect())
        })
    }

    fn subscribe_routing(&mut self, _: Resource<Setup>, layers: Option<Vec<u32>>, access: types::Access) -> Answer {
        self.subscribe(Hook::Routing, access, |info| {
            Ok(expert_layers(info, layers)?.into_iter().map(|layer| Place::Routing { layer }).collect())
        })
    }

    fn subscribe_contribution(
        &mut self,
        _: Resource<Setup>,
        layers: Option<Vec<u32>>,
        experts: Option<Vec<u32>>,
        access: types::Access,
    ) -> Answer {
        self.subscribe(Hook::Contribution, access, |info| {
            let experts = match experts {
                None => vec![None],
                listed => ids("expert", listed, info.experts)?.into_iter().map(Some).collect(),
            };
            let in_layer = |layer| experts.iter().map(move |&expert| Place::Contribution { layer, expert });
            Ok(expert_layers(info, layers)?.into_iter().flat_map(in_layer).collect())
        })
    }

    fn subscribe_stage(
        &mut self,
        _: Resource<Setup>,
        name: String,
        layers: Option<Vec<u32>>,
        access: types::Access,
    ) -> Answer {
        self.subscribe(Hook::Stage, access, |info| {
            let gradient = Gradient::named(&name);
            ensure!(
                gradient.is_none() || access == types::Access::Read,
                "{name} is a gradient, which cannot be written"
            );
            let own_name = gradient.map_or(&name[..], |gradient| gradient.by.stage().name());
            let stage = *info.stages.iter().find(|stage| stage.name() == own_name).with_context(|| {
                let known: Vec<&str> = info.stages.iter().map(|stage| stage.name()).collect();
                format!("the model has no stage \"{name}\"; it has {}", known.join(", "))
            })?;
            let layers = ids("layer", layers, info.layers)?.into_iter();
            let has_stage = |layer: &usize| info.layer_stages[*layer].contains(&stage);
            let layers = if stage.is_in_layer() { layers.filter(has_stage).map(Some).collect() } else { vec![None] };
            let place =
                |layer| gradient.map_or(Place::Stage { stage, layer }, |gradient| Place::Gradient { gradient, layer });
            Ok(layers.into_iter().map(place).collect())
        })
    }

    fn subscribe_logits(&mut self, _: Resource<Setup>, access: types::Access) -> Answer {
        self.subscribe(Hook::Logits, access, |_| Ok(vec![Place::Logits]))
    }

    fn drop(&mut self, _: Resource<Setup>) -> Result<()> {
        Ok(())
    }
}
