//! What could not be compared, and why.

use std::collections::{BTreeMap, BTreeSet};

use kengine_base::counted;

use super::pair::SIDES;

/// The most lines that are kept. Omissions that would need a further line are only counted.
const MAX_LINES: usize = 200;

#[derive(Default)]
struct Extent {
    layers: BTreeSet<usize>,
    count: usize,
}

/// The parts that were not compared, keyed by what they are, the reason, and the noun that counts them.
#[derive(Default)]
pub(crate) struct Omissions {
    lines: BTreeMap<(String, String, &'static str), Extent>,
    more: usize,
}

impl Omissions {
    pub fn add(&mut self, what: &str, layer: Option<usize>, why: &str, count: usize, noun: &'static str) {
        let key = (what.to_owned(), why.to_owned(), noun);
        if count == 0 {
            return;
        }
        if self.lines.len() >= MAX_LINES && !self.lines.contains_key(&key) {
            self.more += 1;
            return;
        }
        let extent = self.lines.entry(key).or_default();
        extent.layers.extend(layer);
        extent.count += count;
    }

    /// Records what only one side has. `counts` are how many the reference and the candidate each have that the other
    /// lacks.
    pub fn lacking(&mut self, what: &str, layer: Option<usize>, counts: [usize; 2], noun: &'static str) {
        for (side, count) in SIDES.into_iter().zip(counts) {
            self.add(what, layer, &format!("only the {side} has them"), count, noun);
        }
    }

    pub fn describe(&self) -> Vec<String> {
        let line = |((what, why, noun), extent): (&(String, String, &str), &Extent)| {
            let layers =
                if extent.layers.is_empty() { String::new() } else { format!(" of {}", layers(&extent.layers)) };
            format!("{what}{layers} ({}): {why}", counted(extent.count, noun))
        };
        self.lines
            .iter()
            .map(line)
            .chain((self.more > 0).then(|| format!("and {} more omissions of other kinds", self.more)))
            .collect()
    }
}

/// Formats a set of layers with ranges, such as "layers 0-3,7".
pub(crate) fn layers(layers: &BTreeSet<usize>) -> String {
    let listed: Vec<usize> = layers.iter().copied().collect();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<String> = listed.chunk_by(|a, b| a + 1 == *b).map(range).collect();
    format!("layer{} {}", if listed.len() == 1 { "" } else { "s" }, ranges.join(","))
}
