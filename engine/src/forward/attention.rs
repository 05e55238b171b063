//! A layer's attention: grouped-query attention, or MLA with an optional sparse indexer.

use anyhow::Result;
use rayon::prelude::*;

use super::{Positions, Step};
use crate::architecture::{Activation, Attention, Grouped, Indexer, Latent, Projections, QueryCompression, Sparsity};
use crate::backend::{AttentionParams, Backend};
use crate::batch::Selection;
use crate::rope::Pairing;
use crate::top;

/// The queries, keys and values, and the gates of the output if there are any.
type Projected<Tensor> = ([Tensor; 3], Option<Tensor>);

impl<B: Backend> Step<'_, B> {
    pub(super) fn attention(
        &mut self,
        layer: usize,
        attention: &Attention,
        input: &B::Tensor,
        positions: &mut Positions<B>,
    ) -> Result<B::Tensor> {
        let (backend, precision) = (self.backend, self.precisions.attention);
        let (projected, gates, sparse) = match &attention.projections {
            Projections::Grouped(grouped) => {
                let (projected, gates) = self.grouped(grouped, attention.heads.size, input, positions)?;
                (projected, gates, false)
            }
            Projections::Latent(latent) => {
                (self.latent(layer, latent, input, positions)?, None, !matches!(latent.sparsity, Sparsity::None))
            }
        };
        let params = AttentionParams {
            heads: attention.heads,
            sinks: attention.sinks.as_ref(),
            picks: sparse.then_some(&positions.picks[..]),
        };
        let mut caches: Vec<&mut B::Cache> = self.caches.iter_mut().map(|layers| &mut layers[layer].mixer).collect();
        let mut mixed = backend.attend(
            projected.each_ref(),
            params,
            &positions.plans[&attention.window],
            &mut caches,
            precision,
        )?;
        for (layers, _) in self.caches.iter_mut().zip(self.retentions).filter(|(_, retention)| retention.closes) {
            layers[layer] = Default::default();
        }
        if let Some(gates) = gates {
            mixed = backend.gate(gates, &mixed, Activation::Sigmoid, precision)?;
        }
        if let Projections::Latent(latent) = &attention.projections {
            mixed = backend.linear_by_head(&mixed, &latent.values_out, precision)?;
        }
        backend.linear(&mixed, &attention.o_proj, precision)
    }

    fn grouped(
        &self,
        grouped: &Grouped,
        head_size: usize,
        input: &B::Tensor,
        positions: &Positions<B>,
    ) -> Result<Projected<B::Tensor>> {
        let (backend, precision) = (self.backend, self.precisions.attention);
        let mut projected = backend.linears(input, grouped.projections(), precision)?;
        let mut gates = None;
        if grouped.gates_output {
            gates = Some(backend.columns(&projected[0], 2 * head_size, head_size..2 * head_size)?);
            projected[0] = backend.columns(&projected[0], 2 * head_size, 0..head_size)?;
        }
        if let Some(norm) = &grouped.value_norm {
            projected[2] = backend.norm(&projected[2], norm, self.precisions.norms)?;
        }
        if let Some(norms) = &grouped.norms {
            let [queries, keys, _] = &mut projected;
            *queries = backend.norm(queries, &norms.query, self.precisions.norms)?;
            *keys = backend.norm(keys, &norms.key, self.precisions.norms)?;
        }
        if let Some(limit) = grouped.clip {
            projected.iter_mut().try_for_each(|tensor| backend.clamp(tensor, limit, precision))?;
        }
        if let Some(rope) = grouped.rope {
            let (rotations, pairing) = (&positions.rotations[rope], self.architecture.ropes[rope].pairing);
            for heads in &mut projected[..2] {
                backend.rotate(heads, head_size, rotations, pairing, precision)?;
            }
        }
        Ok((projected, gates))
    }

    /// Returns MLA's queries, keys and values. The queries are projected into the latent space, so that all heads share
    /// one small cached key, in prefill too.
    fn latent(
        &mut self,
        layer: usize,
        latent: &Latent,
        input: &B::Tensor,
        positions: &mut Positions<B>,
    ) -> Result<[B::Tensor; 3]> {
        let (backend, precision, norms) = (self.backend, self.precisions.attention, self.precisions.norms);
        let &Latent { plain_size, rotated_size, rank, .. } = latent;
        let compressed = (latent.query_compression.as_ref())
            .map(|QueryCompression { projection, norm }| {
                backend.norm(&backend.linear(input, projection, precision)?, norm, norms)
            })
            .transpose()?;
        let query_input = compressed.as_ref().unwrap_or(input);
        if let Sparsity::Own(indexer) = &latent.sparsity {
            positions.picks = self.pick(layer, indexer, input, query_input, positions)?;
            self.lend_picks(layer, indexer.top_k, &mut positions.picks)?;
        }

        let split = |tensor: &B::Tensor, first: usize| {
            let mut rotated = backend.columns(tensor, first + rotated_size, first..first + rotated_size)?;
            self.rotate_latent(&mut rotated, rotated_size, self.architecture.ropes[0].pairing, positions)?;
            anyhow::Ok((backend.columns(tensor, first + rotated_size, 0..first)?, rotated))
        };
        let (plain, rotated) = split(&backend.linear(query_input, &latent.q_proj, precision)?, plain_size)?;
        let queries = backend.join(
            &backend.linear_by_head(&plain, &latent.queries_in, precision)?,
            &rotated,
            latent.queries_in.len(),
        )?;
        let (values, rotated) = split(&backend.linear(input, &latent.kv_proj, precision)?, rank)?;
        let values = backend.norm(&values, &latent.kv_norm, norms)?;
        Ok([queries, backend.join(&values, &rotated, 1)?, values])
    }

    /// Runs the indexer, and picks each row's top-k positions. Like routing, the choice is made on the host, so that
    /// ties fall the same way on every backend.
    fn pick(
        &mut self,
        layer: usize,
        indexer: &Indexer,
        input: &B::Tensor,
        query_input: &B::Tensor,
        positions: &Positions<B>,
    ) -> Result<Vec<Selection>> {
        let (backend, precision) = (self.backend, self.precisions.attention);
        let mut queries = backend.linear(query_input, &indexer.q_proj, precision)?;
        let mut keys = backend.norm(
            &backend.linear(input, &indexer.k_proj, precision)?,
            &indexer.k_norm,
            self.precisions.norms,
        )?;
        [&mut queries, &mut keys]
            .into_iter()
            .try_for_each(|tensor| self.rotate_latent(tensor, indexer.heads.size, indexer.pairing, positions))?;
        let weights = backend.linear(input, &indexer.head_weights, crate::Precision::F32)?;

        let mut caches: Vec<&mut B::Cache> = self.caches.iter_mut().map(|layers| &mut layers[layer].indexer).collect();
        let scores = backend.index([&queries, &keys, &weights], indexer, &positions.plans[&None], &mut caches)?;
        let pick = |(scores, row): (Option<Vec<f32>>, &crate::Row)| {
            let Some(scores) = scores.filter(|scores| scores.len() > indexer.top_k) else { return Ok(None) };
            anyhow::ensure!(
                scores.iter().all(|score| score.is_finite()),
                "the indexer of layer {layer} gives NaN or infinity at {row}"
            );
            Ok(Some(top(&scores, indexer.top_k).into_iter().map(|(_, position)| position).collect()))
        };
        scores.into_par_iter().zip(self.rows).map(pick).collect()
    }

    fn rotate_latent(
        &self,
        heads: &mut B::Tensor,
        size: usize,
        pairing: Pairing,
        positions: &Positions<B>,
    ) -> Result<()> {
        self.backend.rotate(heads, size, &positions.rotations[0], pairing, self.precisions.attention)
    }
}
