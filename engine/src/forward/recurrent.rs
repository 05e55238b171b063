//! A layer's recurrent mixer. It counts as attention for its stages and its precision.

use anyhow::Result;

use super::Step;
use crate::architecture::{Activation, Columns, Recurrent};
use crate::backend::Backend;

impl<B: Backend> Step<'_, B> {
    pub(super) fn recurrent(&mut self, layer: usize, mixer: &Recurrent, input: &B::Tensor) -> Result<B::Tensor> {
        let (backend, precision) = (self.backend, self.precisions.attention);
        let projected = mixer.in_projections.iter().map(|projection| backend.linear(input, projection, precision));
        let projected: Vec<B::Tensor> = projected.collect::<Result<_>>()?;
        let caches = self.caches.iter_mut().map(|layers| &mut layers[layer].mixer);
        let mut caches: Vec<_> = caches.zip(self.retentions.iter().copied()).collect();
        let mixed = backend.scan(&Vec::from_iter(&projected), &mixer.scan, self.slots, &mut caches, precision)?;

        let Columns { projection, period, ref range } = mixer.gate;
        let gates = backend.columns(&projected[projection], period, range.clone())?;
        let gate = |values: &B::Tensor| backend.gate(gates, values, Activation::Silu, precision);
        let norm = |values: &B::Tensor| backend.norm(values, &mixer.norm, self.precisions.norms);
        let output = if mixer.gates_before_norm { norm(&gate(&mixed)?)? } else { gate(&norm(&mixed)?)? };
        backend.linear(&output, &mixer.out_proj, precision)
    }
}
