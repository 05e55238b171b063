//! Records which experts each token goes to, and how close the router's decisions were.

use kengine_probe::ColumnKind::{Float32, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Probe, Result, Routing, Setup, Table, export_probe,
};

struct RouteDump {
    routes: Table,
    margins: Table,
}

impl Probe for RouteDump {
    fn describe() -> Manifest {
        Manifest::new(
            "route-dump",
            env!("CARGO_PKG_VERSION"),
            "Records each token's experts, their weights and the router's margins",
        )
        .reads(Hook::Routing)
        .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to record; all if left out"))
        .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        setup.subscribe_routing(setup.option::<Option<Vec<u32>>>("layers")?.as_deref(), Access::Read)?;
        let [item, position, token, layer, rank, expert, pass] =
            ["item", "position", "token", "layer", "rank", "expert", "pass"].map(|name| (name, Uint32));
        Ok(Self {
            routes: Table::open("routes", &[item, position, token, layer, rank, expert, ("weight", Float32), pass])?,
            margins: Table::open(
                "margins",
                &[item, position, layer, ("top_margin", Float32), ("cut_margin", Float32), pass],
            )?,
        })
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (rows, experts, weights, mut scores) =
            (routing.rows(), routing.experts(), routing.weights(), routing.scores());
        let (top_k, width) = (experts.len() / rows.len(), scores.len() / rows.len());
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
