//! What crosses between the host and candle's device.

mod common;

use anyhow::Result;
use common::{load, rows};
use kengine_engine::{Access, Batch, Context, Device, Hooks, Model, NoHooks, Precision, Precisions, Site, Stage};

const LAYERS: usize = 3;

struct Subscriber(Site, Access);

impl Hooks for Subscriber {
    fn access(&self, site: Site) -> Option<Access> {
        (site == self.0).then_some(self.1)
    }
}

/// Returns the transfers to the host, and those to the device.
fn count(model: &dyn Model, batch: Batch, hooks: &mut dyn Hooks) -> Result<[usize; 2]> {
    let before = model.transfers();
    model.forward(batch, hooks, &mut |_, _| Ok(()))?;
    Ok([model.transfers().to_host - before.to_host, model.transfers().to_device - before.to_device])
}

#[test]
fn a_layer_sends_its_router_logits_and_gets_its_routing() {
    for precision in [Precision::F32, Precision::Bf16] {
        let model = &*load("tiny", Device::CandleCpu);
        // The file has 29 tensors, and the head is the embedding.
        assert_eq!(model.transfers().to_device, 29);
        let (cache, precisions) = (model.open_cache(), Precisions::all(precision));
        let context = Context::Extend(cache.id());
        // Once for a batch: the logits come back, and the tokens, angles, mask and rows for the head go out.
        assert_eq!(
            count(model, Batch::new(rows(0..40, context), precisions), &mut NoHooks).unwrap(),
            [LAYERS + 1, LAYERS + 4]
        );
        for position in 40..43 {
            assert_eq!(
                count(model, Batch::new(rows([position], context), precisions), &mut NoHooks).unwrap(),
                [LAYERS + 1, LAYERS + 3]
            );
        }
    }
}

#[test]
fn any_other_tensor_crosses_only_for_its_subscriber() {
    let model = &*load("tiny", Device::CandleCpu);
    let stage = |stage| Site::Stage { stage, layer: Some(1) };
    for (site, access, more) in [
        (stage(Stage::MoeIn), Access::Read, [1, 0]),
        (stage(Stage::ResidOut), Access::Write, [1, 1]),
        (Site::Contribution { layer: 1, expert: 2 }, Access::Read, [1, 0]),
        (Site::Contribution { layer: 1, expert: 2 }, Access::Write, [1, 1]),
        (stage(Stage::Router), Access::Write, [0, 0]),
        (Site::Logits, Access::Write, [0, 0]),
    ] {
        let cache = model.open_cache();
        let batch = Batch::new(rows(0..40, Context::Extend(cache.id())), Precisions::F32);
        let expected = [LAYERS + 1 + more[0], LAYERS + 4 + more[1]];
        assert_eq!(count(model, batch, &mut Subscriber(site, access)).unwrap(), expected, "{site:?}");
    }
}
