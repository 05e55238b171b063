//! Takes experts out of the model, in one of four ways. Each pass may have its own mode and cells.

mod plan;

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Text, Uint32};
use kengine_probe::{
    Access, Candidates, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, Tensor,
    Value, export_probe, log,
};
use plan::{MODES, Mode, Plan, Shape};

/// The warning about cells that were never hit names this many.
const NAMED_CELLS: usize = 20;

struct Ablate {
    shape: Shape,
    /// By open pass.
    plans: BTreeMap<u32, Plan>,
    hits: Table,
    ever_hit: BTreeMap<(u32, u32), bool>,
}

impl Ablate {
    fn plan(&mut self, pass: u32, modes: &[Mode]) -> Option<&mut Plan> {
        self.plans.get_mut(&pass).filter(|plan| modes.contains(&plan.mode))
    }
}

impl Probe for Ablate {
    fn describe() -> Manifest {
        let mode = "Leave the expert's term out, drop its slot, run another in its place, or exclude it before top-k";
        let cells = "layer:expert, or layer:expert:replacement for a swap, such as 3:7,5:1";
        let modes = MODES.map(|(name, _)| name);
        Manifest::new("ablate", env!("CARGO_PKG_VERSION"), "Takes chosen experts out of the model")
            .reads(Hook::Pass)
            .writes(Hook::Scores)
            .writes(Hook::Routing)
            .writes(Hook::Contribution)
            .option(
                OptionSpec::new("mode", OptionKind::Text, mode)
                    .choices(&modes)
                    .fallback(Value::Text(modes[0].into()))
                    .per_pass(),
            )
            .option(OptionSpec::new("cells", OptionKind::Texts, cells).fallback(Value::Texts(Vec::new())).per_pass())
            .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let shape = Shape::of_model();
        setup.subscribe_passes()?;
        let plan = Plan::parse(&setup.option::<String>("mode")?, &setup.option::<Vec<String>>("cells")?, &shape)?;
        let subscribe = |mode, layers, experts| match mode {
            Mode::Zero => setup.subscribe_contribution(layers, experts, Access::Write),
            Mode::RouteAround | Mode::Swap => setup.subscribe_routing(layers, Access::Write),
            Mode::Mask => setup.subscribe_scores(layers, Access::Write),
        };
        let (layers, experts): (Vec<u32>, Vec<u32>) = plan.cells.keys().copied().unzip();
        let (layers, experts) =
            if setup.varies("cells") { (None, None) } else { (Some(&layers[..]), Some(&experts[..])) };
        for (_, mode) in MODES.into_iter().filter(|&(_, mode)| mode == plan.mode || setup.varies("mode")) {
            subscribe(mode, layers, experts)?;
        }
        let [item, layer, expert, replacement, hits, pass] =
            ["item", "layer", "expert", "replacement", "hits", "pass"].map(|name| (name, Uint32));
        let hits = Table::open("hits", &[item, ("mode", Text), layer, expert, replacement, hits, pass])?;
        Ok(Self { shape, plans: BTreeMap::new(), hits, ever_hit: BTreeMap::new() })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        let plan = Plan::parse(&pass.option::<String>("mode")?, &pass.option::<Vec<String>>("cells")?, &self.shape)?;
        self.plans.insert(pass.index(), plan);
        Ok(())
    }

    fn scores(&mut self, layer: u32, logits: &Tensor, candidates: &Candidates) -> Result {
        for (index, row) in (0..).zip(logits.rows()) {
            let Some(plan) = self.plan(row.pass, &[Mode::Mask]) else { continue };
            let masked: Vec<u32> = plan.experts_in(layer).collect();
            if !masked.is_empty() {
                for expert in candidates.chosen(index) {
                    plan.hit(layer, expert);
                }
                candidates.exclude(&[index], &masked);
            }
        }
        Ok(())
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let top_k = self.shape.top_k as usize;
        let (mut experts, weights) = (routing.experts(), routing.weights());
        let rows = routing.rows().into_iter().zip(experts.chunks_mut(top_k).zip(weights.chunks(top_k)));
        for (index, (row, (experts, weights))) in (0..).zip(rows) {
            let Some(plan) = self.plan(row.pass, &[Mode::RouteAround, Mode::Swap]) else { continue };
            let mut changed = false;
            for slot in experts.iter_mut() {
                if let Some(cell) = slot.and_then(|expert| plan.hit(layer, expert)) {
                    (*slot, changed) = (cell.replacement, true);
                }
            }
            if changed && plan.mode == Mode::Swap {
                routing.write(index, experts, weights);
            } else if changed {
                // The survivors keep their order and close ranks.
                experts.sort_by_key(Option::is_none);
                routing.select(index, experts);
            }
        }
        Ok(())
    }

    fn contribution(&mut self, layer: u32, expert: u32, values: &Tensor) -> Result {
        let mut is_hit = |pass| self.plan(pass, &[Mode::Zero]).is_some_and(|plan| plan.hit(layer, expert).is_some());
        let rows: Vec<u32> =
            (0..).zip(values.rows()).filter(|(_, row)| is_hit(row.pass)).map(|(index, _)| index).collect();
        values.scale(&rows, 0.0);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        let Some(plan) = self.plans.remove(&pass.index()) else { return Ok(()) };
        for ((layer, expert), cell) in plan.cells {
            *self.ever_hit.entry((layer, expert)).or_default() |= cell.hits > 0;
            self.hits.push(&[
                pass.item().into(),
                plan.mode_name.into(),
                layer.into(),
                expert.into(),
                cell.replacement.into(),
                cell.hits.into(),
                pass.index().into(),
            ])?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result {
        let missed: Vec<String> = self
            .ever_hit
            .iter()
            .filter(|(_, hit)| !**hit)
            .map(|((layer, expert), _)| format!("{layer}:{expert}"))
            .collect();
        if self.ever_hit.is_empty() {
            log("no cells were given, so nothing was ablated");
        } else if !missed.is_empty() {
            let more = if missed.len() > NAMED_CELLS { ", ... (see the table hits)" } else { "" };
            let named = missed[..missed.len().min(NAMED_CELLS)].join(", ");
            log(&format!("never hit, because no token chose them: {named}{more}"));
        }
        Ok(())
    }
}

export_probe!(Ablate);
