//! How far two runs' routers agree, and how close the decisions were where they do not.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kengine_engine::top;
use kengine_recording::{EXPERTS, SCORES, Series, in_layer};
use serde::Serialize;

use super::omissions::Omissions;
use super::pair::{Pair, SharedItem};

/// vllm.cpp's reports call a margin below this narrow.
const NARROW: f64 = 0.05;

/// The two runs' routing of one token in one layer.
#[derive(Clone, Debug, Serialize)]
pub struct RoutePair {
    pub item: usize,
    pub position: u32,
    pub decode_position: Option<i64>,
    pub layer: usize,
    /// The number of experts that both runs chose.
    pub overlap: usize,
    pub agrees: bool,
    /// The lead in router score of the last expert in the top-k over the first one outside it.
    pub reference_cut_margin: Option<f64>,
    pub candidate_cut_margin: Option<f64>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Agreement {
    pub pairs: usize,
    shared: usize,
    agreeing: usize,
}

impl Agreement {
    pub fn overlap(self) -> Option<f64> {
        (self.pairs > 0).then(|| self.shared as f64 / self.pairs as f64)
    }

    pub fn share(self) -> Option<f64> {
        (self.pairs > 0).then(|| self.agreeing as f64 / self.pairs as f64)
    }

    fn add(&mut self, pair: &RoutePair) {
        self.pairs += 1;
        self.shared += pair.overlap;
        self.agreeing += usize::from(pair.agrees);
    }
}

/// The routing of a token that flipped, summarised over its layers. The margins are the reference's if it has router
/// scores, and otherwise the candidate's.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RoutersAtFlip {
    pub layers_rerouted: Option<usize>,
    pub least_cut_margin: Option<f64>,
    pub median_cut_margin: Option<f64>,
    pub narrow_cut_margins: Option<usize>,
}

impl RoutersAtFlip {
    fn of(layers: &[(Option<bool>, Option<f64>)]) -> Self {
        let mut margins: Vec<f64> = layers.iter().filter_map(|&(_, margin)| margin).collect();
        margins.sort_unstable_by(f64::total_cmp);
        Self {
            layers_rerouted: layers
                .iter()
                .filter_map(|&(agrees, _)| agrees.map(|agrees| usize::from(!agrees)))
                .reduce(|a, b| a + b),
            least_cut_margin: margins.first().copied(),
            median_cut_margin: margins.get(margins.len() / 2).copied(),
            narrow_cut_margins: margins.first().map(|_| margins.partition_point(|&margin| margin < NARROW)),
        }
    }
}

/// One side's routes in one layer.
struct Routes {
    experts: Series,
    scores: Option<Series>,
}

impl Routes {
    fn chosen(&self, row: usize, experts: Option<usize>) -> Result<BTreeSet<u32>> {
        let mut chosen = BTreeSet::new();
        for id in self.experts.read(row..row + 1)?.into_iter().filter(|&id| id != -1.0) {
            let exists = id.fract() == 0.0 && id >= 0.0 && experts.is_none_or(|experts| id < experts as f32);
            ensure!(exists, "different shapes: {} has an expert {id}, which the model lacks", self.experts.name);
            chosen.insert(id as u32);
        }
        Ok(chosen)
    }

    fn cut_margin(&self, position: u32) -> Result<Option<f64>> {
        let Some(scores) = self.scores.as_ref().map_or(Ok(None), |scores| scores.at(position))? else {
            return Ok(None);
        };
        let (top_k, best) = (self.experts.width, top(&scores, self.experts.width + 1));
        let margin = best.get(top_k).map(|&(first_out, _)| f64::from(best[top_k - 1].0) - f64::from(first_out));
        Ok(margin.filter(|margin| margin.is_finite()))
    }
}

#[derive(Default)]
pub(crate) struct Routers {
    pub total: Agreement,
    pub by_layer: BTreeMap<usize, Agreement>,
    pub top_k: Option<usize>,
    /// The first routing that differs, in the lowest layer that has one.
    pub first_difference: Option<RoutePair>,
}

impl Routers {
    /// Compares one item's routes, and returns a summary for each position in `flips`, which must ascend. `compared`
    /// gets every pair, and whether it is notable: the routes differ, or the position flipped. Only notable pairs have
    /// margins.
    pub fn add(
        &mut self,
        pair: &Pair,
        item: &SharedItem,
        flips: &[u32],
        omissions: &mut Omissions,
        compared: &mut dyn FnMut(&RoutePair, bool) -> Result<()>,
    ) -> Result<Vec<RoutersAtFlip>> {
        let experts = pair.runs.iter().find_map(|run| run.shape.experts);
        let mut at_flips = vec![Vec::new(); flips.len()];
        for &layer in item.traces[0].expert_layers().union(&item.traces[1].expert_layers()) {
            let [ours, theirs] = item.traces.each_ref().map(|trace| {
                let scores = trace.series(&in_layer(layer, SCORES))?;
                anyhow::Ok(trace.series(&in_layer(layer, EXPERTS))?.map(|experts| Routes { experts, scores }))
            });
            let (sides, mut shared) = ([ours?, theirs?], 0);
            for (layers, &position) in at_flips.iter_mut().zip(flips) {
                let margins =
                    sides.iter().flatten().map(|side| side.cut_margin(position)).collect::<Result<Vec<_>>>()?;
                layers.push((None, margins.into_iter().flatten().next()));
            }
            if let [Some(reference), Some(candidate)] = &sides {
                let ([ours, theirs], widths) = (pair.names(), [reference.experts.width, candidate.experts.width]);
                ensure!(
                    widths[0] == widths[1],
                    "different shapes: {ours} has {} experts a token, and {theirs} has {}",
                    widths[0],
                    widths[1]
                );
                self.top_k = Some(widths[0]);
                for (row, &position) in reference.experts.positions.iter().enumerate() {
                    let Some(their_row) = candidate.experts.row_at(position) else { continue };
                    let (ours, theirs) = (reference.chosen(row, experts)?, candidate.chosen(their_row, experts)?);
                    let (agrees, flip) = (ours == theirs, flips.binary_search(&position).ok());
                    let is_notable = !agrees || flip.is_some();
                    let margin = |side: &Routes| if is_notable { side.cut_margin(position) } else { Ok(None) };
                    let routes = RoutePair {
                        item: item.index,
                        position,
                        decode_position: item.decode_position(position),
                        layer,
                        overlap: ours.intersection(&theirs).count(),
                        agrees,
                        reference_cut_margin: margin(reference)?,
                        candidate_cut_margin: margin(candidate)?,
                    };
                    if let Some((known, _)) = flip.and_then(|flip| at_flips[flip].last_mut()) {
                        *known = Some(agrees);
                    }
                    shared += 1;
                    compared(&routes, is_notable)?;
                    self.count(routes);
                }
            }
            let own = sides.map(|side| side.map_or(0, |side| side.experts.positions.len() - shared));
            omissions.lacking("routes", Some(layer), own, "row");
        }
        Ok(at_flips.iter().map(|layers| RoutersAtFlip::of(layers)).collect())
    }

    fn count(&mut self, routes: RoutePair) {
        self.total.add(&routes);
        self.by_layer.entry(routes.layer).or_default().add(&routes);
        if !routes.agrees && self.first_difference.as_ref().is_none_or(|first| routes.layer < first.layer) {
            self.first_difference = Some(routes);
        }
    }
}
