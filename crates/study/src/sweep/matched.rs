//! Random sets whose experts are chosen about as often as those of the user's set.
//!
//! A set that someone finds worth testing is usually made of busy experts, and beats uniformly drawn sets for that
//! reason alone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kengine_base::{Reporter, Unit};
use kengine_corpus::Corpus;

use kengine_host::{Discard, Probe, ProbeSet};
use kengine_store::caveats;
use kengine_store::plan::Design;

use super::round::Size;
use super::targets::{DRAWS_FOR_A_SET, Place, Target, Work};
use crate::measure::Walker;
use crate::statistics::{Draws, Use, median};
use crate::tap::Tap;
use crate::{Cell, LoadedModel};

/// An expert can stand for another if their frequencies are within this factor.
const MAX_FACTOR: f64 = 1.5;

/// However far off they are, this many of the nearest experts can stand for one.
const MIN_PEERS: usize = 3;

/// This many sets are drawn for each that is kept.
const CANDIDATES_FOR_A_SET: usize = 4;

/// The number of tokens that chose each expert, by layer and expert.
type Counts = BTreeMap<(usize, usize), f64>;

/// Runs the corpus once to count the experts' tokens. Then it adds the matched sets to `work`, and gives every set its
/// frequency.
pub(super) fn add_sets(
    work: &mut Work,
    design: &Design,
    model: &LoadedModel,
    expert_stats: &[Probe],
    corpus: &mut Corpus,
    reporter: &dyn Reporter,
) -> Result<()> {
    let fed = Size::total(&Size::of_each(corpus)?).fed;
    reporter.task_begins("Counting each expert's tokens", Unit::Tokens, 0, fed as u64);
    let counts = count(model, expert_stats, corpus, reporter)?;
    reporter.task_ends();
    let experts: Vec<usize> = (0..model.info().experts).filter(|&expert| Some(expert) != design.replacement).collect();
    let given = &work.targets[0].0;
    let sets = draw(given, &counts, &experts, design.matched_sets, design.seed);
    let frequency = |cells: &[Cell]| total(cells, &counts) / (cells.len() * fed) as f64;
    let matched_frequency = median(sets.iter().map(|set| frequency(set)));
    if let Some(caveat) = matched_frequency.and_then(|matched| caveats::poorly_matched(frequency(given), matched)) {
        reporter.note(&format!("warning: {caveat}"));
    }
    for cells in sets {
        work.places.push(Place { number: work.targets.len(), is_matched: true, frequency: None });
        work.targets.push(Target::new(cells, design, model.info())?);
    }
    for (place, Target(cells)) in work.places.iter_mut().zip(&work.targets) {
        place.frequency = Some(frequency(cells));
    }
    Ok(())
}

fn count(model: &LoadedModel, expert_stats: &[Probe], corpus: &mut Corpus, reporter: &dyn Reporter) -> Result<Counts> {
    let counts =
        Tap::new("experts", ["layer", "expert", "routed"], Counts::new(), |counts, [layer, expert, routed]| {
            *counts.entry((layer as usize, expert as usize)).or_default() += routed;
        });
    let mut hooks = ProbeSet::start(expert_stats, &model.view, |_| counts.around(Box::new(Discard)))?;
    let passes = corpus.items()?.map(|item| item.map(|item| (item.into_true_pass(), ())));
    Walker::new(model, &mut hooks, reporter).run(passes, drop, |_, (), _| Ok(()))?;
    hooks.finish().map(|()| std::mem::take(&mut *counts.state()))
}

fn total(cells: &[Cell], counts: &Counts) -> f64 {
    cells.iter().filter_map(|cell| counts.get(&(cell.layer, cell.expert))).sum()
}

/// Draws up to `count` sets that differ from `given`, in which each of its cells is replaced by one of the `experts` of
/// its layer with about as many tokens. It keeps those that are nearest to `given` in total frequency.
///
/// The given cells are peers too. Without them the drawn sets would overlap each other but never the given one, which
/// would then stand out by chance far too often.
fn draw(given: &[Cell], counts: &Counts, experts: &[usize], count: usize, seed: u64) -> Vec<Vec<Cell>> {
    // One token is added to each count, so that unused experts have a ratio too.
    let distance = |a: &[Cell], b: &[Cell]| {
        let [a, b] = [a, b].map(|cells| total(cells, counts) + 1.0);
        (a / b).max(b / a)
    };
    let peers_of = |&cell: &Cell| {
        let rivals = given.iter().filter(|own| own.layer == cell.layer).count();
        let mut peers: Vec<Cell> = experts.iter().map(|&expert| Cell { expert, replacement: None, ..cell }).collect();
        peers.sort_by(|&a, &b| distance(&[a], &[cell]).total_cmp(&distance(&[b], &[cell])));
        let near = peers.partition_point(|&peer| distance(&[peer], &[cell]) <= MAX_FACTOR);
        peers.truncate(near.max(MIN_PEERS + rivals));
        peers
    };
    let peers: Vec<Vec<Cell>> = given.iter().map(peers_of).collect();
    let one_set = |attempt: usize| {
        let (mut draws, mut set) = (Draws::new(seed, Use::MatchedSet, [attempt, 0]), BTreeSet::new());
        for peers in &peers {
            let free: Vec<&Cell> = peers.iter().filter(|peer| !set.contains(*peer)).collect();
            set.insert(**free.get(draws.below(free.len()))?);
        }
        Some(Vec::from_iter(set))
    };
    let own: BTreeSet<Cell> = given.iter().map(|&cell| Cell { replacement: None, ..cell }).collect();
    let mut seen = BTreeSet::from([Vec::from_iter(own)]);
    let attempts = (0..DRAWS_FOR_A_SET * count).filter_map(one_set).filter(|set| seen.insert(set.clone()));
    let mut sets: Vec<Vec<Cell>> = attempts.take(CANDIDATES_FOR_A_SET * count).collect();
    sets.sort_by(|a, b| distance(a, given).total_cmp(&distance(b, given)));
    sets.truncate(count);
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where effects have nothing to do with the choice of a set, it beats all of 19 matched sets once in 20 times.
    #[test]
    fn a_set_that_is_nothing_special_seldom_stands_out() {
        let experts: Vec<usize> = (0..32).collect();
        let stands_out = |&trial: &usize| {
            let mut draws = Draws::new(1, Use::MatchedSet, [trial, 1]);
            let mut random = |least: usize| -> Counts {
                experts.iter().map(|&expert| ((0, expert), (least + draws.below(1000)) as f64)).collect()
            };
            let (counts, effects) = (random(100), random(0));
            let given: Vec<Cell> = (0..4).map(|expert| Cell { layer: 0, expert, replacement: None }).collect();
            let sets = draw(&given, &counts, &experts, 19, trial as u64);
            assert!(sets.len() == 19 && !sets.contains(&given));
            sets.iter().all(|set| total(set, &effects) < total(&given, &effects))
        };
        let count = (0..1000).filter(stands_out).count();
        assert!((25..=70).contains(&count), "{count}");
    }
}
