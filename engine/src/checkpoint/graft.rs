//! One model made of two checkpoints of it, such as a quantised one with the original's experts.

use std::collections::BTreeMap;
use std::mem::swap;

use anyhow::{Result, ensure};

use super::Checkpoint;
use crate::Operation;
use crate::architecture::{Architecture, Block, Operator};
use crate::visit::VisitWeights;

impl Checkpoint {
    /// Takes these kinds of operation from `donor`, with their weights and settings. The result keeps this checkpoint's
    /// [`Identity`](super::Identity).
    pub fn graft(mut self, donor: &Self, kinds: &[Operation]) -> Result<Self> {
        let mut theirs = donor.architecture.clone();
        let ours = &mut self.architecture;
        let shape = |Architecture { info, .. }: &Architecture| {
            (info.layer_stages.clone(), [info.hidden_size, info.vocab_size, info.experts, info.top_k])
        };
        ensure!(shape(ours) == shape(&theirs), "the two checkpoints are of different shapes");

        theirs.visit_weights(&mut |weight| weight.tensor += self.tensors.len());
        self.tensors.extend_from_slice(&donor.tensors);
        self.weight_files.extend(&donor.weight_files);
        ours.tensors.specs.append(&mut theirs.tensors.specs);
        let mut kinds = kinds.to_vec();
        kinds.sort_unstable();
        kinds.dedup();
        for kind in kinds {
            exchange_outside_layers(ours, &mut theirs, kind);
            for (ours, theirs) in ours.layers.iter_mut().zip(&mut theirs.layers) {
                if kind == Operation::Residual {
                    swap(&mut ours.scale, &mut theirs.scale);
                }
                ours.blocks.iter_mut().zip(&mut theirs.blocks).for_each(|(ours, theirs)| exchange(ours, theirs, kind));
            }
        }
        self.drop_unused_tensors();
        Ok(self)
    }

    /// Removes the tensors that no weight refers to. A device is sent every tensor in the list, so the list must not
    /// hold two whole models.
    fn drop_unused_tensors(&mut self) {
        let (mut used, mut new_indices) = (Vec::new(), BTreeMap::new());
        self.architecture.visit_weights(&mut |weight| {
            weight.tensor = *new_indices.entry(weight.tensor).or_insert_with(|| {
                used.push(weight.tensor);
                used.len() - 1
            });
        });
        let specs = &mut self.architecture.tensors.specs;
        *specs = used.iter().map(|&index| specs[index].clone()).collect();
        self.tensors = used.iter().map(|&index| self.tensors[index].clone()).collect();
    }
}

macro_rules! swap_fields {
    ($ours:ident, $theirs:ident: $($field:ident),*) => {{ $(swap(&mut $ours.$field, &mut $theirs.$field);)* }};
}

fn exchange_outside_layers(ours: &mut Architecture, theirs: &mut Architecture, kind: Operation) {
    match kind {
        Operation::Residual => swap_fields!(ours, theirs: embedding, embedding_multiplier, residual_multiplier),
        Operation::Norms => swap_fields!(ours, theirs: final_norm),
        // RoPE's pairing depends on the order of the query and key weights' rows, so it goes with the attention.
        Operation::Attention => swap_fields!(ours, theirs: ropes),
        Operation::Head => swap_fields!(ours, theirs: head, logits_divisor, logits_cap),
        Operation::Router | Operation::Experts => {}
    }
}

fn exchange(ours: &mut Block, theirs: &mut Block, kind: Operation) {
    match (kind, &mut ours.operator, &mut theirs.operator) {
        (Operation::Norms, ..) => swap_fields!(ours, theirs: norm, post_norm),
        (Operation::Attention, Operator::Attention(ours), Operator::Attention(theirs)) => swap(ours, theirs),
        (Operation::Attention, Operator::Recurrent(ours), Operator::Recurrent(theirs)) => swap(ours, theirs),
        (Operation::Router, Operator::Moe(ours), Operator::Moe(theirs)) => {
            swap_fields!(ours, theirs: before_router, router, bias, expert_scales, rule)
        }
        (Operation::Experts, Operator::Moe(ours), Operator::Moe(theirs)) => {
            swap_fields!(ours, theirs: experts, shared, shared_gate, around_experts, around_shared);
        }
        (Operation::Experts, Operator::Dense(ours), Operator::Dense(theirs)) => swap(ours, theirs),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn the_visitor_reaches_every_tensor_of_every_family_and_a_graft_keeps_one_model() {
        let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models");
        let folders = std::fs::read_dir(models).unwrap().map(|entry| entry.unwrap().path());
        let folders: Vec<_> = folders.filter(|folder| folder.join("config.json").exists()).collect();
        assert!(folders.len() > 11);
        for folder in folders {
            let checkpoint = Checkpoint::open(&folder).unwrap();
            let names = |checkpoint: &Checkpoint| {
                let mut names: Vec<String> = checkpoint.tensors.iter().map(|tensor| tensor.name.clone()).collect();
                names.sort();
                names
            };
            for kind in Operation::ALL {
                let grafted = checkpoint.clone().graft(&checkpoint, &[kind]).unwrap();
                assert_eq!(names(&grafted), names(&checkpoint), "{folder:?}, {kind:?}");
            }
        }
    }
}
