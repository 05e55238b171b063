//! Sums what the usual measures of an expert's importance are made of: use, gate and output norm.

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Float64, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, Tensor, export_probe,
};

#[derive(Default)]
struct Sums {
    routed: u32,
    gate: f64,
    norm: f64,
    gate_norm: f64,
}

struct ExpertStats {
    /// In the layer under way: by expert, pass and position.
    gates: BTreeMap<(u32, u32, u32), f32>,
    /// By open pass, and then by layer and expert.
    sums: BTreeMap<u32, BTreeMap<(u32, u32), Sums>>,
    experts: Table,
}

impl Probe for ExpertStats {
    fn describe() -> Manifest {
        let about = "Sums each expert's tokens, gates and output norms. Put it after any probe that writes";
        Manifest::new("expert-stats", env!("CARGO_PKG_VERSION"), about)
            .reads(Hook::Pass)
            .reads(Hook::Routing)
            .reads(Hook::Contribution)
            .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to measure; all if left out"))
            .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let layers = setup.option::<Option<Vec<u32>>>("layers")?;
        setup.subscribe_passes()?;
        setup.subscribe_routing(layers.as_deref(), Access::Read)?;
        setup.subscribe_contribution(layers.as_deref(), None, Access::Read)?;
        let [item, layer, expert, routed, pass] =
            ["item", "layer", "expert", "routed", "pass"].map(|name| (name, Uint32));
        let [gate, norm, gate_norm] = ["gate", "norm", "gate_norm"].map(|name| (name, Float64));
        let experts = Table::open("experts", &[item, layer, expert, routed, gate, norm, gate_norm, pass])?;
        Ok(Self { gates: BTreeMap::new(), sums: BTreeMap::new(), experts })
    }

    fn routing(&mut self, _: u32, routing: &Routing) -> Result {
        let (rows, top_k) = (routing.rows(), routing.top_k() as usize);
        self.gates.clear();
        for (slot, (expert, weight)) in routing.experts().into_iter().zip(routing.weights()).enumerate() {
            let (Some(expert), row) = (expert, &rows[slot / top_k]) else { continue };
            *self.gates.entry((expert, row.pass, row.position)).or_default() += weight;
        }
        Ok(())
    }

    fn contribution(&mut self, layer: u32, expert: u32, values: &Tensor) -> Result {
        for (row, summary) in values.rows().iter().zip(values.summarize()) {
            let gate = self.gates.get(&(expert, row.pass, row.position));
            let gate = f64::from(*gate.ok_or("a later probe changed the routing: put this one after it")?);
            // The hook shows the weighted output, so under a gate of 0 the expert's own is unknown.
            let norm = if gate == 0.0 { f64::NAN } else { summary.norm / gate.abs() };
            let sums = self.sums.entry(row.pass).or_default().entry((layer, expert)).or_default();
            sums.routed += 1;
            sums.gate += gate;
            sums.norm += norm;
            sums.gate_norm += summary.norm.copysign(gate);
        }
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        let (item, pass) = (pass.item(), pass.index());
        for ((layer, expert), Sums { routed, gate, norm, gate_norm }) in self.sums.remove(&pass).unwrap_or_default() {
            self.experts.push(&[
                item.into(),
                layer.into(),
                expert.into(),
                routed.into(),
                gate.into(),
                (!norm.is_nan()).then_some(norm).into(),
                gate_norm.into(),
                pass.into(),
            ])?;
        }
        Ok(())
    }
}

export_probe!(ExpertStats);
