//! The tensors that a family asks of a checkpoint.

use std::ops::Range;

/// What a tensor has to do with experts, which is what pruning needs to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Common,
    /// Its first dimension runs over the layer's experts.
    Stacked {
        layer: usize,
    },
    /// It belongs to one expert, whose id follows `.experts.` in its name.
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

/// Some rows of a tensor, whose leading dimensions count as one. They lie within one of its matrices.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    /// An index into [`Inventory::specs`].
    pub tensor: usize,
    pub rows: Range<usize>,
}

impl Weight {
    /// `count` rows from `first`, both relative to this weight.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        let start = self.rows.start + first;
        Self { tensor: self.tensor, rows: start..start + count }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Inventory {
    pub specs: Vec<TensorSpec>,
    /// The names of tensors that may be there and are not run begin with one of these.
    pub skipped: Vec<String>,
}

impl Inventory {
    pub fn add(&mut self, names: Vec<String>, shape: &[usize], role: Role) -> Weight {
        self.specs.push(TensorSpec { names, shape: shape.to_vec(), role });
        Weight { tensor: self.specs.len() - 1, rows: 0..shape[..shape.len() - 1].iter().product() }
    }

    /// The number of values in `weight`.
    pub fn size(&self, weight: &Weight) -> usize {
        weight.rows.len() * self.specs[weight.tensor].shape.last().unwrap_or(&1)
    }
}
