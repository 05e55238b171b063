//! The tensors that a family asks of a checkpoint.

use std::ops::Range;

/// What a tensor has to do with experts, which is what pruning needs to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Common,
    /// The tensor's first dimension runs over the layer's experts.
    Stacked {
        layer: usize,
    },
    /// The tensor belongs to one expert, whose id follows `.experts.` in its name.
    Single {
        layer: usize,
        expert: usize,
    },
}

/// A tensor that the checkpoint must hold.
#[derive(Clone, Debug)]
pub(crate) struct TensorSpec {
    /// The published name first, then other spellings.
    pub names: Vec<String>,
    pub shape: Vec<usize>,
    pub role: Role,
}

/// A range of a tensor's rows, with all its leading dimensions flattened into one.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    /// An index into [`Inventory::specs`].
    pub tensor: usize,
    pub rows: Range<usize>,
}

impl Weight {
    /// Takes `count` rows, starting `first` rows into this weight.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        let start = self.rows.start + first;
        Self { tensor: self.tensor, rows: start..start + count }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Inventory {
    pub specs: Vec<TensorSpec>,
    /// The name prefixes of tensors that the checkpoint may hold but that are not run.
    pub skipped: Vec<String>,
    /// The name prefixes of the multi-token prediction layers, which are not run either.
    pub prediction_layers: Vec<String>,
}

impl Inventory {
    pub fn add(&mut self, names: Vec<String>, shape: &[usize], role: Role) -> Weight {
        self.specs.push(TensorSpec { names, shape: shape.to_vec(), role });
        self.whole(self.specs.len() - 1)
    }

    /// All rows of the tensor with this index.
    pub fn whole(&self, tensor: usize) -> Weight {
        Weight { tensor, rows: 0..self.specs[tensor].shape.iter().rev().skip(1).product() }
    }

    /// Changes the start of every name that begins with `from`.
    pub fn rename(&mut self, from: &str, to: &str) {
        let names = self.specs.iter_mut().flat_map(|spec| &mut spec.names);
        for name in names.chain(&mut self.skipped).chain(&mut self.prediction_layers) {
            if name.starts_with(from) {
                name.replace_range(..from.len(), to);
            }
        }
    }

    pub fn skips(&self, name: &str) -> bool {
        self.skipped.iter().chain(&self.prediction_layers).any(|start| name.starts_with(start))
    }

    /// The number of values in `weight`.
    pub fn size(&self, weight: &Weight) -> usize {
        weight.rows.len() * self.specs[weight.tensor].shape.last().unwrap_or(&1)
    }
}
