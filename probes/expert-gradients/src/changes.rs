//! How each ablation would change one row's routing weights.

use std::collections::{BTreeMap, BTreeSet};

use kengine_probe::{Ranked, Result, Routing, model};

pub const MODES: [&str; 4] = ["zero", "route-around", "swap", "mask"];

pub enum Ablation {
    Zero,
    RouteAround,
    /// The map has the replacement of each layer and expert that is to be estimated.
    Swap(BTreeMap<(u32, u32), u32>),
    /// In some models, masking an expert also changes rows that did not choose it.
    Mask {
        is_coupled: bool,
    },
}

/// What ablating `expert` adds to the routing weight of the expert `affected`.
pub struct Change {
    pub row: u32,
    pub expert: u32,
    pub affected: u32,
    pub amount: f32,
}

impl Ablation {
    pub fn parse(mode: &str, swaps: &[String]) -> Result<Self> {
        let swap = |text: &String| match text
            .split(':')
            .map(str::parse)
            .collect::<std::result::Result<Vec<u32>, _>>()
            .as_deref()
        {
            Ok(&[layer, expert, other])
                if layer < model::layers() && expert.max(other) < model::experts() && expert != other =>
            {
                Ok(((layer, expert), other))
            }
            _ => Err(format!("\"{text}\" is not layer:expert:replacement, with a layer and two experts of the model")),
        };
        if swaps.is_empty() == (mode == "swap") {
            return Err("the option swaps goes with the mode swap, which needs it".into());
        }
        Ok(match mode {
            "zero" => Self::Zero,
            "route-around" => Self::RouteAround,
            "swap" => Self::Swap(swaps.iter().map(swap).collect::<Result<_>>()?),
            _ => Self::Mask { is_coupled: model::couples_experts() },
        })
    }

    /// Appends the changes of a row whose experts and weights are `slots`, expert by expert.
    pub fn add_changes(&self, layer: u32, routing: &Routing, row: u32, slots: &[Ranked], changes: &mut Vec<Change>) {
        let experts: BTreeSet<u32> = match self {
            Self::Mask { is_coupled: true } => (0..model::experts()).collect(),
            _ => slots.iter().map(|slot| slot.index).collect(),
        };
        for expert in experts {
            let others = || slots.iter().copied().filter(|slot| slot.index != expert);
            let after: Vec<Ranked> = match self {
                Self::Zero => others().collect(),
                Self::RouteAround => routing.weigh(row, &others().map(|slot| slot.index).collect::<Vec<_>>()),
                Self::Mask { .. } => routing.without(row, expert),
                Self::Swap(swaps) => {
                    let Some(&index) = swaps.get(&(layer, expert)) else { continue };
                    slots
                        .iter()
                        .map(|&slot| if slot.index == expert { Ranked { index, ..slot } } else { slot })
                        .collect()
                }
            };
            let mut amounts = BTreeMap::<u32, f64>::new();
            for (slots, sign) in [(&after[..], 1.0), (slots, -1.0)] {
                slots.iter().for_each(|slot| *amounts.entry(slot.index).or_default() += sign * f64::from(slot.value));
            }
            let changed = amounts.into_iter().filter(|&(_, amount)| amount != 0.0);
            changes.extend(changed.map(|(affected, amount)| Change { row, expert, affected, amount: amount as f32 }));
        }
    }
}
