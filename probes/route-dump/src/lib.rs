//! Records which experts each token goes to, and how close the router's decisions were.

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Float32, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Row, Setup, Table, TensorFile, Value,
    export_probe, open_tensors,
};
use recorded::{StageLog, decimals, positions, stretches, tensor_name};

/// How many of a row's best scores vllm.cpp logs.
const LOGGED_SCORES: usize = 8;

struct RouteDump {
    routes: Table,
    margins: Table,
    /// For each open pass, if whole tensors are wanted.
    files: BTreeMap<u32, TensorFile>,
    saves: bool,
    log: Option<StageLog>,
}

/// A layer's routing of one batch.
struct Routes {
    layer: u32,
    rows: Vec<Row>,
    experts: Vec<Option<u32>>,
    weights: Vec<f32>,
    scores: Vec<f32>,
    top_k: usize,
    width: usize,
}

impl Routes {
    fn save(&self, files: &BTreeMap<u32, TensorFile>) {
        let Self { layer, top_k, width, .. } = *self;
        let names = ["experts", "weights", "scores"].map(|name| tensor_name(Some(layer), name));
        for stretch in stretches(&self.rows) {
            let Some(file) = files.get(&self.rows[stretch.start].pass) else { continue };
            let slots = stretch.start * top_k..stretch.end * top_k;
            let ids: Vec<i64> = self.experts[slots.clone()].iter().map(|id| id.map_or(-1, i64::from)).collect();
            file.append_integers(&names[0], Some(top_k as u32), &ids);
            file.append(&names[1], top_k as u32, &self.weights[slots]);
            file.append(&names[2], width as u32, &self.scores[stretch.start * width..stretch.end * width]);
            let positions = positions(&self.rows[stretch]);
            names.iter().for_each(|name| file.append_integers(&format!("{name}.positions"), None, &positions));
        }
    }

    fn log(&self, log: &mut StageLog, logits: &[f32]) {
        let Self { layer, top_k, width, .. } = *self;
        for stretch in stretches(&self.rows) {
            for (token, row) in stretch.clone().enumerate() {
                let slots =
                    (row * top_k..(row + 1) * top_k).filter_map(|at| Some((self.experts[at]?, self.weights[at])));
                let (ids, weights): (Vec<String>, Vec<f32>) =
                    slots.map(|(id, weight)| (id.to_string(), weight)).unzip();
                let sum: f64 = logits[row * width..][..width].iter().copied().map(f64::from).sum();
                let mut scores = self.scores[row * width..][..width].to_vec();
                scores.sort_unstable_by(|a, b| b.total_cmp(a));
                scores.truncate(LOGGED_SCORES);
                for line in [
                    format!(
                        "route tok={token} logit_sum={sum:.6} ids=[{}] w=[{}]",
                        ids.join(","),
                        decimals(&weights, ",")
                    ),
                    format!("route_scores tok={token} top8=[{}]", decimals(&scores, ",")),
                ] {
                    log.add(&self.rows[stretch.clone()], layer.into(), &line);
                }
            }
        }
    }
}

impl Probe for RouteDump {
    fn describe() -> Manifest {
        let whole = "Also save experts, weights and scores as tensors, in one safetensors file for each pass";
        Manifest::new(
            "route-dump",
            env!("CARGO_PKG_VERSION"),
            "Records each token's experts, their weights and the router's margins",
        )
        .reads(Hook::Pass)
        .reads(Hook::Routing)
        .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to record; all if left out"))
        .option(OptionSpec::new("whole", OptionKind::Boolean, whole).fallback(Value::Boolean(false)))
        .option(StageLog::option())
        .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        setup.subscribe_routing(setup.option::<Option<Vec<u32>>>("layers")?.as_deref(), Access::Read)?;
        let [item, position, token, layer, rank, expert, pass] =
            ["item", "position", "token", "layer", "rank", "expert", "pass"].map(|name| (name, Uint32));
        let saves = setup.option("whole")?;
        if saves {
            setup.subscribe_passes()?;
        }
        Ok(Self {
            files: BTreeMap::new(),
            saves,
            log: StageLog::open(setup)?,
            routes: Table::open("routes", &[item, position, token, layer, rank, expert, ("weight", Float32), pass])?,
            margins: Table::open(
                "margins",
                &[item, position, layer, ("top_margin", Float32), ("cut_margin", Float32), pass],
            )?,
        })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        if self.saves {
            self.files.insert(pass.index(), open_tensors(&format!("pass-{}", pass.index()))?);
        }
        self.log.iter_mut().for_each(|log| log.begin_pass(pass));
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.files.remove(&pass.index());
        self.log.iter_mut().for_each(|log| log.end_pass(pass));
        Ok(())
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (rows, experts, weights, scores) = (routing.rows(), routing.experts(), routing.weights(), routing.scores());
        let (top_k, width) = (experts.len() / rows.len(), scores.len() / rows.len());
        let routes = Routes { layer, rows, experts, weights, scores, top_k, width };
        if self.saves {
            routes.save(&self.files);
        }
        if let Some(log) = &mut self.log {
            routes.log(log, &routing.logits());
        }
        let Routes { rows, experts, weights, mut scores, .. } = routes;
        for (index, (row, scores)) in rows.iter().zip(scores.chunks_mut(width)).enumerate() {
            let [item, position, pass] = [row.item, row.position, row.pass];
            for (rank, slot) in (0u32..).zip(index * top_k..(index + 1) * top_k) {
                let Some(expert) = experts[slot] else { continue };
                self.routes.push(&[
                    item.into(),
                    position.into(),
                    row.token.into(),
                    layer.into(),
                    rank.into(),
                    expert.into(),
                    weights[slot].into(),
                    pass.into(),
                ])?;
            }
            let [top, cut] = margins(scores, top_k);
            self.margins.push(&[item.into(), position.into(), layer.into(), top.into(), cut.into(), pass.into()])?;
        }
        Ok(())
    }
}

/// The best score's lead over the second, and the last one in over the first one out.
/// There is no margin over an expert that does not exist or could not be chosen.
fn margins(scores: &mut [f32], top_k: usize) -> [Option<f32>; 2] {
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let last = top_k.min(scores.len() - 1);
    scores.select_nth_unstable_by(last, descending).0.sort_unstable_by(descending);
    [1, top_k].map(|rank| scores.get(rank).filter(|score| score.is_finite()).map(|score| scores[rank - 1] - score))
}

export_probe!(RouteDump);
