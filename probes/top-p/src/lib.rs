//! Keeps each token's heaviest experts until they hold a share of its gate mass, and drops the rest.

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::Uint32;
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, Value, export_probe,
};

struct Walk {
    share: f64,
    /// By layer: the tokens, their slots, and those that were kept.
    counts: BTreeMap<u32, [u32; 3]>,
}

struct TopP {
    reweighs: bool,
    /// By open pass.
    walks: BTreeMap<u32, Walk>,
    kept: Table,
}

fn checked(share: f64) -> Result<f64> {
    if share > 0.0 && share <= 1.0 {
        Ok(share)
    } else {
        Err(format!("p is {share}, but must be above 0 and at most 1"))
    }
}

impl Probe for TopP {
    fn describe() -> Manifest {
        let reweigh = "Weigh the survivors by the model's own rule, which renormalises them in most models";
        Manifest::new("top-p", env!("CARGO_PKG_VERSION"), "Drops a token's experts beyond a share of its gate mass")
            .reads(Hook::Pass)
            .writes(Hook::Routing)
            .option(
                OptionSpec::new("p", OptionKind::Number, "The share to reach").fallback(Value::Number(0.9)).per_pass(),
            )
            .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to thin; all if left out"))
            .option(OptionSpec::new("reweigh", OptionKind::Boolean, reweigh).fallback(Value::Boolean(true)))
            .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        checked(setup.option("p")?)?;
        setup.subscribe_passes()?;
        setup.subscribe_routing(setup.option::<Option<Vec<u32>>>("layers")?.as_deref(), Access::Write)?;
        let kept =
            Table::open("kept", &["item", "layer", "tokens", "slots", "kept", "pass"].map(|name| (name, Uint32)))?;
        Ok(Self { reweighs: setup.option("reweigh")?, walks: BTreeMap::new(), kept })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        self.walks.insert(pass.index(), Walk { share: checked(pass.option("p")?)?, counts: BTreeMap::new() });
        Ok(())
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (top_k, mut experts, mut weights) = (routing.top_k() as usize, routing.experts(), routing.weights());
        let rows = routing.rows().into_iter().zip(experts.chunks_mut(top_k).zip(weights.chunks_mut(top_k)));
        for (index, (row, (experts, weights))) in (0..).zip(rows) {
            let Some(walk) = self.walks.get_mut(&row.pass) else { continue };
            // Under a router bias, the best expert need not be the heaviest.
            let mut heaviest: Vec<usize> = (0..top_k).filter(|&slot| experts[slot].is_some()).collect();
            heaviest.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
            let mass = |slots: &[usize]| slots.iter().map(|&slot| f64::from(weights[slot])).sum::<f64>();
            let is_enough =
                |&count: &usize| walk.share < 1.0 && mass(&heaviest[..count]) >= walk.share * mass(&heaviest);
            let kept = (1..heaviest.len()).find(is_enough).unwrap_or(heaviest.len());

            let counts = walk.counts.entry(layer).or_default();
            *counts = [counts[0] + 1, counts[1] + heaviest.len() as u32, counts[2] + kept as u32];
            if kept < heaviest.len() {
                heaviest[kept..].iter().for_each(|&slot| (experts[slot], weights[slot]) = (None, 0.0));
                if self.reweighs { routing.select(index, experts) } else { routing.write(index, experts, weights) }
            }
        }
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        for (layer, [tokens, slots, kept]) in self.walks.remove(&pass.index()).into_iter().flat_map(|walk| walk.counts)
        {
            self.kept.push(&[pass.item(), layer, tokens, slots, kept, pass.index()].map(Into::into))?;
        }
        Ok(())
    }
}

export_probe!(TopP);
