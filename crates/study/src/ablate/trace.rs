//! colibri's route trace, made from the table of a `route-dump` that runs after `ablate`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use kengine_host::{Discard, Outputs, Pass};

use crate::tap::Tap;

/// Whether every line of a file is `call row layer` and then slots, and some line has a slot.
pub(super) fn is_trace(path: &Path) -> bool {
    let is_slot = |field: &str| {
        field
            .split_once(':')
            .is_some_and(|(expert, weight)| expert.parse::<u32>().is_ok() && weight.parse::<f32>().is_ok())
    };
    let count_slots = |line: io::Result<String>| {
        let line = line.ok()?;
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (place, slots) = fields.split_at_checked(3)?;
        (place.iter().all(|number| number.parse::<u64>().is_ok()) && slots.iter().all(|slot| is_slot(slot)))
            .then_some(slots.len())
    };
    File::open(path).is_ok_and(|file| BufReader::new(file).lines().map(count_slots).sum::<Option<usize>>() > Some(0))
}

/// The position, expert and weight of each slot, in the order of positions and then of slots.
type Slots = Vec<(u32, u32, f32)>;

/// Holds the routes of the open passes, by pass and layer.
pub(super) struct Trace(Tap<BTreeMap<(u32, usize), Slots>, 5>);

impl Trace {
    pub fn new() -> Self {
        let columns = ["pass", "layer", "position", "expert", "weight"];
        Self(Tap::new("routes", columns, BTreeMap::new(), |routes, [pass, layer, position, expert, weight]| {
            routes.entry((pass as u32, layer as usize)).or_default().push((
                position as u32,
                expert as u32,
                weight as f32,
            ));
        }))
    }

    pub fn outputs(&self) -> Box<dyn Outputs> {
        self.0.around(Box::new(Discard))
    }

    /// Writes the trace of one pass. colibri runs an item in one call for each MoE layer, and numbers those calls.
    pub fn write(&self, pass: &Pass, expert_layers: &[usize], to: &mut dyn Write) -> io::Result<()> {
        for (call, &layer) in (pass.index as usize * expert_layers.len()..).zip(expert_layers) {
            let mut slots = self.0.state().remove(&(pass.index, layer)).unwrap_or_default().into_iter().peekable();
            for row in 0..pass.tokens.len() as u32 {
                write!(to, "{call} {row} {layer}")?;
                while let Some((_, expert, weight)) = slots.next_if(|&(position, ..)| position == row) {
                    write!(to, " {expert}:{weight:.4}")?;
                }
                writeln!(to)?;
            }
        }
        Ok(())
    }
}
