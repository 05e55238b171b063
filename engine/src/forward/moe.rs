//! A layer's mixture of experts.

use anyhow::Result;

use super::{Step, not_finite};
use crate::architecture::{Adapter, Moe};
use crate::backend::Backend;
use crate::{Precision, Routing, Row, Scores, Site, Stage};

impl<B: Backend> Step<'_, B> {
    pub(super) fn moe(&mut self, layer: usize, moe: &Moe, input: &B::Tensor) -> Result<B::Tensor> {
        let (backend, precision) = (self.backend, self.precisions.experts);
        let groups = self.route(layer, moe, input)?.groups();
        let adapted = self.adapt(&moe.around_experts.before, input, precision)?;
        let routed_input = adapted.as_ref().unwrap_or(input);
        let mut mixture = backend.experts(routed_input, &moe.experts, &groups, precision)?;
        for (index, group) in groups.iter().enumerate() {
            let site = Site::Contribution { layer, expert: group.expert };
            if let Some(access) = self.hooks.access(site) {
                let rows: Vec<Row> = group.rows.iter().map(|&row| self.rows[row]).collect();
                let contribution = backend.contribution(&mut mixture, index)?;
                backend.lend(contribution, access, |values| self.hooks.matrix(site, &rows, values))?;
            }
        }
        let sum = backend.accumulate(routed_input, &groups, mixture, precision)?;
        let mut output = self.adapt(&moe.around_experts.after, &sum, precision)?.unwrap_or(sum);

        if let Some(shared) = &moe.shared {
            let gate = moe.shared_gate.as_ref().map(|gate| backend.linear(input, gate, precision)).transpose()?;
            let adapted = self.adapt(&moe.around_shared.before, input, precision)?;
            let shared = backend.mlp(adapted.as_ref().unwrap_or(input), shared, gate.as_ref(), precision)?;
            let shared = self.adapt(&moe.around_shared.after, &shared, precision)?.unwrap_or(shared);
            let shared = self.stage(Stage::MoeShared, Some(layer), shared)?;
            backend.add_scaled(&mut output, &shared, 1.0, precision)?;
        }
        Ok(output)
    }

    fn route(&mut self, layer: usize, moe: &Moe, input: &B::Tensor) -> Result<Routing> {
        let (backend, precision) = (self.backend, self.precisions.router);
        let adapted = self.adapt(&moe.before_router, input, precision)?;
        backend.route(backend.linear(adapted.as_ref().unwrap_or(input), &moe.router, precision)?, |mut logits| {
            // The router logits go to the host anyway, so a hook on them costs no further transfer.
            let site = Site::Stage { stage: Stage::Router, layer: Some(layer) };
            if self.hooks.access(site).is_some() {
                self.hooks.matrix(site, self.rows, &mut logits)?;
            }
            if let Some(index) = logits.first_non_finite_row() {
                return Err(not_finite(&format!("the router logits of layer {layer}"), self.rows[index]));
            }
            Scores::new(moe.rule.clone(), logits).route_with(self.hooks, layer, self.rows)
        })
    }

    /// Applies an adapter if there is one. It has the precision of the branch that it belongs to.
    fn adapt(&self, adapter: &Option<Adapter>, input: &B::Tensor, precision: Precision) -> Result<Option<B::Tensor>> {
        let apply = |adapter: &Adapter| match adapter {
            Adapter::Scale { weight, factor } => self.backend.multiply(input, weight, *factor, precision),
            Adapter::Norm(norm) => self.backend.norm(input, norm, precision),
            Adapter::Linear(linear) => self.backend.linear(input, linear, precision),
        };
        adapter.as_ref().map(apply).transpose()
    }
}
