//! The logit lens: the final norm and the head by themselves, for use while a forward pass is under way.

use anyhow::Result;

use crate::architecture::{Linear, Norm};
use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::{Checkpoint, Kernel, Matrix, Precisions};

/// A lens reads the mapped weights on the CPU, whatever the model's device.
pub struct Lens {
    backend: Cpu,
    kernel: Kernel,
    norm: Norm,
    head: Linear,
    divisor: f32,
    cap: Option<f32>,
    precisions: Precisions,
}

impl Lens {
    pub fn new(Checkpoint { architecture, tensors, .. }: &Checkpoint, kernel: Kernel, precisions: Precisions) -> Self {
        Self {
            backend: Cpu::new(tensors.clone(), kernel),
            kernel,
            norm: architecture.final_norm.clone(),
            head: architecture.head.clone(),
            divisor: architecture.logits_divisor,
            cap: architecture.logits_cap,
            precisions,
        }
    }

    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// Computes logits for `rows`, which must be as wide as the residual stream.
    pub fn logits(&self, rows: &Matrix) -> Result<Matrix> {
        let Self { backend, precisions, .. } = self;
        let mut logits =
            backend.linear(&backend.norm(rows, &self.norm, precisions.norms)?, &self.head, precisions.head)?;
        backend.divide(&mut logits, self.divisor, precisions.head)?;
        if let Some(cap) = self.cap {
            backend.soft_cap(&mut logits, cap, precisions.head)?;
        }
        Ok(logits)
    }
}
