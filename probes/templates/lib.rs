use std::collections::BTreeMap;

use kengine_probe::ColumnKind::Uint32;
use kengine_probe::{Access, Hook, Manifest, Probe, Result, Routing, Setup, Table, export_probe};

struct RouteCounter {
    /// By layer and expert.
    counts: BTreeMap<(u32, u32), u32>,
}

impl Probe for RouteCounter {
    fn describe() -> Manifest {
        Manifest::new("probe-name", "0.1.0", "Counts the tokens that each expert gets").reads(Hook::Routing)
    }

    fn configure(setup: &Setup) -> Result<Self> {
        setup.subscribe_routing(None, Access::Read)?;
        Ok(Self { counts: BTreeMap::new() })
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        for expert in routing.experts().into_iter().flatten() {
            *self.counts.entry((layer, expert)).or_default() += 1;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result {
        let mut table = Table::open("counts", &[("layer", Uint32), ("expert", Uint32), ("tokens", Uint32)])?;
        for (&(layer, expert), &tokens) in &self.counts {
            table.push(&[layer.into(), expert.into(), tokens.into()])?;
        }
        Ok(())
    }
}

export_probe!(RouteCounter);
