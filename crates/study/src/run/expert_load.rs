//! Counts the rows of `route-dump`'s table on their way to the file, for the summary.

use kengine_engine::ModelInfo;
use kengine_host::{Outputs, Probe};
use serde::Serialize;

use crate::tap::Tap;

#[derive(Debug, Serialize)]
pub struct LayerLoad {
    pub layer: u32,
    /// For each expert, the number of top-k slots that it filled.
    pub counts: Vec<u64>,
}

pub(super) struct ExpertLoad {
    /// The counts of slots, indexed by layer and expert.
    counts: Tap<Vec<Vec<u64>>, 2>,
    tapped: bool,
}

impl ExpertLoad {
    pub fn new(info: &ModelInfo) -> Self {
        // Any probe can call itself `route-dump`, so the layer and the expert may be null or out of range.
        let add = |counts: &mut Vec<Vec<u64>>, [layer, expert]: [f64; 2]| {
            if layer.is_nan() || expert.is_nan() {
                return;
            }
            let count = counts.get_mut(layer as usize).and_then(|counts| counts.get_mut(expert as usize));
            count.into_iter().for_each(|count| *count += 1);
        };
        let counts = Tap::new("routes", ["layer", "expert"], vec![vec![0; info.experts]; info.layers], add);
        Self { counts, tapped: false }
    }

    pub fn tap(&mut self, probe: &Probe, outputs: Box<dyn Outputs>) -> Box<dyn Outputs> {
        if self.tapped || probe.manifest().name != "route-dump" {
            return outputs;
        }
        self.tapped = true;
        self.counts.around(outputs)
    }

    pub fn by_layer(self) -> Option<Vec<LayerLoad>> {
        let layers = (0..).zip(std::mem::take(&mut *self.counts.state()));
        let recorded = layers.filter(|(_, counts)| counts.iter().any(|&count| count > 0));
        self.tapped.then(|| recorded.map(|(layer, counts)| LayerLoad { layer, counts }).collect())
    }
}
