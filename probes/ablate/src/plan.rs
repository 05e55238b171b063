//! What to ablate in one pass, checked against the model.

use std::collections::BTreeMap;

use kengine_probe::{Result, model};

pub const MODES: [(&str, Mode); 4] =
    [("zero", Mode::Zero), ("route-around", Mode::RouteAround), ("swap", Mode::Swap), ("mask", Mode::Mask)];

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Zero,
    RouteAround,
    Swap,
    Mask,
}

pub struct Cell {
    pub replacement: Option<u32>,
    /// The rows that chose the expert, or under `mask` would have.
    pub hits: u32,
}

pub struct Plan {
    pub mode: Mode,
    pub mode_name: &'static str,
    /// By layer and expert.
    pub cells: BTreeMap<(u32, u32), Cell>,
}

/// The facts that a plan is checked against.
pub struct Shape {
    expert_layers: Vec<u32>,
    experts: u32,
    pub top_k: u32,
}

impl Shape {
    pub fn of_model() -> Self {
        Self { expert_layers: model::expert_layers(), experts: model::experts(), top_k: model::top_k() }
    }
}

impl Plan {
    pub fn parse(mode: &str, cells: &[String], shape: &Shape) -> Result<Self> {
        let (mode_name, mode) = MODES.into_iter().find(|(name, _)| *name == mode).ok_or("unknown mode")?;
        let mut plan = Self { mode, mode_name, cells: BTreeMap::new() };
        for cell in cells {
            plan.add(cell, shape).map_err(|error| format!("cell \"{cell}\": {error}"))?;
        }
        Ok(plan)
    }

    fn add(&mut self, cell: &str, shape: &Shape) -> Result {
        let numbers: Option<Vec<u32>> = cell.split(':').map(|number| number.trim().parse().ok()).collect();
        let (layer, expert, replacement) = match (self.mode, numbers.as_deref()) {
            (Mode::Swap, Some(&[layer, expert, replacement])) => (layer, expert, Some(replacement)),
            (Mode::Swap, _) => return Err("a swap needs layer:expert:replacement".into()),
            (_, Some(&[layer, expert])) => (layer, expert, None),
            _ => return Err(format!("the mode {} needs layer:expert", self.mode_name)),
        };
        if !shape.expert_layers.contains(&layer) {
            return Err(match shape.expert_layers.first().zip(shape.expert_layers.last()) {
                Some((first, last)) => {
                    format!("layer {layer} has no experts: the model has them in layers {first} to {last}")
                }
                None => "the model has no experts".into(),
            });
        }
        if let Some(id) = [Some(expert), replacement].into_iter().flatten().find(|&id| id >= shape.experts) {
            return Err(format!("expert {id} does not exist: layer {layer} has experts 0 to {}", shape.experts - 1));
        }
        if replacement == Some(expert) {
            return Err("an expert cannot be its own replacement".into());
        }
        if self.cells.insert((layer, expert), Cell { replacement, hits: 0 }).is_some() {
            return Err("it is given twice".into());
        }
        if self.mode == Mode::Mask {
            let left = shape.experts - self.experts_in(layer).count() as u32;
            if left < shape.top_k {
                return Err(format!(
                    "masking it leaves {left} experts in layer {layer}, but the model chooses {}",
                    shape.top_k
                ));
            }
        }
        Ok(())
    }

    pub fn experts_in(&self, layer: u32) -> impl Iterator<Item = u32> {
        self.cells.range((layer, 0)..=(layer, u32::MAX)).map(|(&(_, expert), _)| expert)
    }

    /// Counts a hit if this is one of the cells.
    pub fn hit(&mut self, layer: u32, expert: u32) -> Option<&Cell> {
        let cell = self.cells.get_mut(&(layer, expert))?;
        cell.hits += 1;
        Some(cell)
    }
}
