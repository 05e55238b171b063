//! Which labels route where, and how far each expert specialises in some.

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Float64, Int64, Text, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, export_probe, log,
    model,
};

/// The counts take memory for every cell of every value.
const MAX_VALUES: usize = 1000;

struct Counts {
    /// By layer.
    tokens: Vec<i64>,
    /// By layer and expert.
    routed: Vec<i64>,
}

struct ExpertAtlas {
    label: Option<String>,
    layers: Vec<u32>,
    experts: usize,
    by_value: BTreeMap<String, Counts>,
    /// By open pass.
    values: BTreeMap<u32, String>,
}

impl Probe for ExpertAtlas {
    fn describe() -> Manifest {
        Manifest::new("expert-atlas", env!("CARGO_PKG_VERSION"), "Records which labels route to which experts")
            .reads(Hook::Pass)
            .reads(Hook::Routing)
            .option(OptionSpec::new(
                "label",
                OptionKind::Text,
                "The items' field to go by; their only label if left out",
            ))
            .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to record; all if left out"))
            .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let mut layers = setup.option::<Option<Vec<u32>>>("layers")?.unwrap_or_else(model::expert_layers);
        layers.sort_unstable();
        layers.dedup();
        setup.subscribe_passes()?;
        setup.subscribe_routing(Some(&layers), Access::Read)?;
        let (label, experts) = (setup.option("label")?, model::experts() as usize);
        Ok(Self { label, layers, experts, by_value: BTreeMap::new(), values: BTreeMap::new() })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        let labels = pass.labels();
        let names = || labels.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        let label = match (&self.label, &labels[..]) {
            (Some(label), _) | (None, [(label, _)]) => label.clone(),
            (None, []) => return Err("the item has no label: give --input with a field such as \"domain\"".into()),
            (None, _) => return Err(format!("set the option label to one of {}", names())),
        };
        let value =
            labels.iter().find(|(name, _)| *name == label).ok_or(format!("the item has no label {label}"))?.1.clone();
        let empty = || Counts { tokens: vec![0; self.layers.len()], routed: vec![0; self.layers.len() * self.experts] };
        self.by_value.entry(value.clone()).or_insert_with(empty);
        if self.by_value.len() > MAX_VALUES {
            return Err(format!("the label {label} has more than {MAX_VALUES} values"));
        }
        self.label = Some(label);
        self.values.insert(pass.index(), value);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.values.remove(&pass.index());
        Ok(())
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let place = self.layers.partition_point(|&own| own < layer);
        for (row, slots) in routing.rows().iter().zip(routing.experts().chunks(routing.top_k() as usize)) {
            let Some(counts) = self.values.get(&row.pass).and_then(|value| self.by_value.get_mut(value)) else {
                continue;
            };
            counts.tokens[place] += 1;
            for (slot, &expert) in slots.iter().enumerate() {
                if let Some(expert) = expert.filter(|_| !slots[..slot].contains(&expert)) {
                    counts.routed[place * self.experts + expert as usize] += 1;
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result {
        let (cell, routed) = ([("layer", Uint32), ("expert", Uint32)], ("routed", Int64));
        let mut atlas = Table::open(
            "atlas",
            &[&cell[..], &[("label", Text), routed, ("rate", Float64), ("share", Float64)]].concat(),
        )?;
        let mut experts =
            Table::open("experts", &[&cell[..], &[routed, ("top_label", Text), ("specialisation", Float64)]].concat())?;
        let labels = self.by_value.len();
        if labels < 2 {
            log("the label has only one value, so there is no specialisation");
        }
        for (index, place) in (0..self.layers.len() * self.experts).map(|index| (index, index / self.experts)) {
            let (layer, expert) = (self.layers[place], (index % self.experts) as u32);
            // Rates, so that a label with more text does not pass for a speciality.
            let rate = |counts: &Counts| counts.routed[index] as f64 / counts.tokens[place].max(1) as f64;
            let total: f64 = self.by_value.values().map(rate).sum();
            let (mut entropy, mut top, mut routed) = (0.0, (None, 0.0), 0);
            for (value, counts) in &self.by_value {
                let share = (total > 0.0).then(|| rate(counts) / total);
                if let Some(share) = share.filter(|&share| share > 0.0) {
                    entropy -= share * share.ln();
                    top = if share > top.1 { (Some(value.as_str()), share) } else { top };
                }
                routed += counts.routed[index];
                let count = counts.routed[index].into();
                atlas.push(&[
                    layer.into(),
                    expert.into(),
                    value.as_str().into(),
                    count,
                    rate(counts).into(),
                    share.into(),
                ])?;
            }
            let specialisation = (routed > 0 && labels > 1).then(|| (1.0 - entropy / (labels as f64).ln()).max(0.0));
            experts.push(&[layer.into(), expert.into(), routed.into(), top.0.into(), specialisation.into()])?;
        }
        Ok(())
    }
}

export_probe!(ExpertAtlas);
