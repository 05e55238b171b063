//! Sums what the estimate of every expert's effect is made of, from one backward pass for each loss.
//!
//! An ablation changes a row's MoE output by `d`, which is the sum of each expert's output times the change of its
//! routing weight. The gradient of the gates is each expert's output times `g`, the gradient of the MoE output. So
//! `g · d` is the sum of those gradients times the changes.

mod changes;

use std::collections::{BTreeMap, BTreeSet};

use changes::{Ablation, Change, MODES};
use kengine_probe::ColumnKind::{Float64, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Ranked, Result, Routing, Setup, Table, Tensor, Value,
    export_probe,
};

const GOLD: &str = "grad.gates";
const KL: &str = "grad.kl.gates";
const MAX_DRAWS: u32 = 256;

/// The sums over a pass's rows for one cell.
#[derive(Default)]
struct Sums {
    changed: u32,
    gold: f64,
    gold_squares: f64,
    kl: f64,
    /// Each draw has its own sum of squares.
    draw_squares: Vec<f64>,
    /// The row with the largest sum of squares, over the draws and the gold tokens.
    peak_position: u32,
    peak_squares: f64,
}

/// The changes of one layer, which wait for its gradients.
struct Waiting {
    changes: Vec<Change>,
    /// The sum of squares so far, for each row and ablated expert in the order of `changes`.
    squares: Vec<f64>,
    losses_left: usize,
}

struct ExpertGradients {
    ablation: Ablation,
    /// The stages that the probe has subscribed to. The draws come first.
    stages: Vec<String>,
    draws: usize,
    waiting: BTreeMap<u32, Waiting>,
    /// The sums by open pass, and then by layer and expert.
    sums: BTreeMap<u32, BTreeMap<(u32, u32), Sums>>,
    table: Table,
}

fn by_row_and_expert(changes: &[Change]) -> impl Iterator<Item = &[Change]> {
    changes.chunk_by(|a, b| (a.row, a.expert) == (b.row, b.expert))
}

impl Probe for ExpertGradients {
    fn describe() -> Manifest {
        let about = "Estimates each expert's effect from gradients. Put it after any probe that writes";
        let option = |name, kind, help, fallback| OptionSpec::new(name, kind, help).fallback(fallback);
        Manifest::new("expert-gradients", env!("CARGO_PKG_VERSION"), about)
            .reads(Hook::Pass)
            .reads(Hook::Routing)
            .reads(Hook::Stage)
            .option(
                option("mode", OptionKind::Text, "The ablation, as in `ablate`", Value::Text(MODES[0].into()))
                    .choices(&MODES),
            )
            .option(option(
                "swaps",
                OptionKind::Texts,
                "For a swap: layer:expert:replacement for each cell",
                Value::Texts(Vec::new()),
            ))
            .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to estimate; all if left out"))
            .option(option("draws", OptionKind::Integer, "The backward passes with drawn tokens", Value::Integer(2)))
            .option(option("gold", OptionKind::Boolean, "Differentiate the NLL of the text", Value::Boolean(true)))
            .option(option(
                "kl",
                OptionKind::Boolean,
                "Differentiate the KL from the untouched model",
                Value::Boolean(false),
            ))
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let ablation = Ablation::parse(&setup.option::<String>("mode")?, &setup.option::<Vec<String>>("swaps")?)?;
        let (layers, draws) = (setup.option::<Option<Vec<u32>>>("layers")?, setup.option::<u32>("draws")?);
        if draws > MAX_DRAWS {
            return Err(format!("draws must be at most {MAX_DRAWS}"));
        }
        let mut stages: Vec<String> = (0..draws).map(|draw| format!("grad.draw{draw}.gates")).collect();
        stages.extend(setup.option::<bool>("gold")?.then(|| GOLD.into()));
        stages.extend(setup.option::<bool>("kl")?.then(|| KL.into()));
        if stages.is_empty() {
            return Err("there is nothing to differentiate: set gold, kl or draws".into());
        }
        setup.subscribe_passes()?;
        setup.subscribe_routing(layers.as_deref(), Access::Read)?;
        stages.iter().try_for_each(|stage| setup.subscribe_stage(stage, layers.as_deref(), Access::Read))?;
        let columns = [
            ("item", Uint32),
            ("layer", Uint32),
            ("expert", Uint32),
            ("changed", Uint32),
            ("nll", Float64),
            ("nll_squares", Float64),
            ("draw_squares", Float64),
            ("kl", Float64),
            ("peak_position", Uint32),
            ("peak_squares", Float64),
            ("pass", Uint32),
        ];
        let table = Table::open("gradients", &columns)?;
        Ok(Self { ablation, stages, draws: draws as usize, waiting: BTreeMap::new(), sums: BTreeMap::new(), table })
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (experts, weights, top_k) = (routing.experts(), routing.weights(), routing.top_k() as usize);
        let mut changes = Vec::new();
        for (row, (experts, weights)) in (0..).zip(experts.chunks(top_k).zip(weights.chunks(top_k))) {
            let slot = |(expert, &value): (&Option<u32>, &f32)| Some(Ranked { index: (*expert)?, value });
            let (slots, start): (Vec<Ranked>, _) =
                (experts.iter().zip(weights).filter_map(slot).collect(), changes.len());
            self.ablation.add_changes(layer, routing, row, &slots, &mut changes);
            let newcomers =
                changes[start..].iter().map(|change| change.affected).filter(|&own| !experts.contains(&Some(own)));
            routing.stand_by(row, &Vec::from_iter(BTreeSet::from_iter(newcomers)));
        }
        changes.shrink_to_fit();
        let squares = vec![0.0; by_row_and_expert(&changes).count()];
        self.waiting.insert(layer, Waiting { changes, squares, losses_left: self.stages.len() });
        Ok(())
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, gates: &Tensor) -> Result {
        let layer = layer.unwrap_or_default();
        let waiting = self.waiting.get_mut(&layer).ok_or("a gradient came without its routing")?;
        let (rows, width, values) = (gates.rows(), gates.width(), gates.read(0, gates.row_count()));
        let loss = self.stages.iter().position(|own| own == stage).unwrap_or_default();
        for (changes, squares) in by_row_and_expert(&waiting.changes).zip(&mut waiting.squares) {
            let term = |change: &Change| {
                f64::from(change.amount) * f64::from(values[(change.row * width + change.affected) as usize])
            };
            let product: f64 = changes.iter().map(term).sum();
            if product.is_nan() {
                return Err("a later probe changed the routing: put this one after it".into());
            }
            let row = &rows[changes[0].row as usize];
            let sums = self.sums.entry(row.pass).or_default().entry((layer, changes[0].expert)).or_default();
            sums.changed += u32::from(loss == 0);
            sums.draw_squares.resize(self.draws, 0.0);
            match stage {
                GOLD => (sums.gold, sums.gold_squares) = (sums.gold + product, sums.gold_squares + product * product),
                KL => sums.kl += product,
                _ => sums.draw_squares[loss] += product * product,
            }
            *squares += if stage == KL { 0.0 } else { product * product };
            if waiting.losses_left == 1 && *squares > sums.peak_squares {
                (sums.peak_position, sums.peak_squares) = (row.position, *squares);
            }
        }
        waiting.losses_left -= 1;
        self.waiting.retain(|_, waiting| waiting.losses_left > 0);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        let (item, pass) = (pass.item(), pass.index());
        let [has_gold, has_kl] = [GOLD, KL].map(|stage| self.stages.iter().any(|own| own == stage));
        for ((layer, expert), sums) in self.sums.remove(&pass).unwrap_or_default() {
            let mean_squares = (self.draws > 0).then(|| sums.draw_squares.iter().sum::<f64>() / self.draws as f64);
            self.table.push(&[
                item.into(),
                layer.into(),
                expert.into(),
                sums.changed.into(),
                has_gold.then_some(sums.gold).into(),
                has_gold.then_some(sums.gold_squares).into(),
                mean_squares.into(),
                has_kl.then_some(sums.kl).into(),
                sums.peak_position.into(),
                sums.peak_squares.into(),
                pass.into(),
            ])?;
        }
        Ok(())
    }
}

export_probe!(ExpertGradients);
