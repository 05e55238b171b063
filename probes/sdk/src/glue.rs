//! Connects the WIT's exported functions to the one instance of a [`Probe`].

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use crate::bindings::exports::kengine::probe::{
    contribution_hook, lifecycle, logits_hook, pass_hook, routing_hook, scores_hook, stage_hook,
};
use crate::{Candidates, Manifest, Pass, Probe, Result, Routing, Setup, Tensor, table};

thread_local! {
    static INSTANCE: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

pub struct Exported<P>(PhantomData<P>);

impl<P: Probe> Exported<P> {
    fn with(hook: impl FnOnce(&mut P) -> Result) -> Result {
        let outcome = INSTANCE.with_borrow_mut(|instance| {
            hook(instance.as_mut().and_then(|probe| probe.downcast_mut()).ok_or("the probe is not configured")?)
        });
        table::flush_all();
        outcome
    }
}

impl<P: Probe> lifecycle::Guest for Exported<P> {
    fn describe() -> Manifest {
        P::describe()
    }

    fn configure(setup: &Setup) -> Result {
        INSTANCE.set(Some(Box::new(P::configure(setup)?)));
        table::flush_all();
        Ok(())
    }

    fn finish() -> Result {
        Self::with(P::finish)?;
        // Lets a probe's own buffered writers flush as they drop.
        INSTANCE.take();
        Ok(())
    }
}

impl<P: Probe> pass_hook::Guest for Exported<P> {
    fn begin_pass(pass: &Pass) -> Result {
        Self::with(|probe| probe.begin_pass(pass))
    }

    fn end_pass(pass: &Pass) -> Result {
        Self::with(|probe| probe.end_pass(pass))
    }
}

impl<P: Probe> scores_hook::Guest for Exported<P> {
    fn on_scores(layer: u32, logits: &Tensor, candidates: &Candidates) -> Result {
        Self::with(|probe| probe.scores(layer, logits, candidates))
    }
}

impl<P: Probe> routing_hook::Guest for Exported<P> {
    fn on_routing(layer: u32, routing: &Routing) -> Result {
        Self::with(|probe| probe.routing(layer, routing))
    }
}

impl<P: Probe> contribution_hook::Guest for Exported<P> {
    fn on_contribution(layer: u32, expert: u32, values: &Tensor) -> Result {
        Self::with(|probe| probe.contribution(layer, expert, values))
    }
}

impl<P: Probe> stage_hook::Guest for Exported<P> {
    fn on_stage(stage: String, layer: Option<u32>, values: &Tensor) -> Result {
        Self::with(|probe| probe.stage(&stage, layer, values))
    }
}

impl<P: Probe> logits_hook::Guest for Exported<P> {
    fn on_logits(logits: &Tensor) -> Result {
        Self::with(|probe| probe.logits(logits))
    }
}
