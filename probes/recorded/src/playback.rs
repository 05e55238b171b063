//! Reads the recording that the option `from` names, for the rows of a batch.

use std::collections::BTreeMap;

use kengine_probe::{Manifest, OptionKind, OptionSpec, Pass, Result, Row, Setup, Value, log, recordings};

const FROM: &str = "from";

struct Walk {
    tokens: Option<Vec<u32>>,
    /// The first position whose token is not the recorded one.
    parted_at: Option<u32>,
    /// From here on the model chooses the tokens, so it is no mistake that they part.
    free_from: Option<u32>,
}

pub struct Playback {
    skips: bool,
    /// By pass.
    walks: BTreeMap<u32, Walk>,
    /// Rows of tensors that were played back, and that were left alone.
    counts: [u64; 2],
    /// The first item that was skipped because its tokens are not the recorded ones, and the position where they part.
    first_parting: Option<(u32, u32)>,
}

impl Playback {
    pub fn declare(manifest: Manifest, from: &str) -> Manifest {
        let missing = "What to do at a position that the recording lacks, or where the input has other tokens";
        manifest.option(OptionSpec::new(FROM, OptionKind::Recording, from).required()).option(
            OptionSpec::new("missing", OptionKind::Text, missing)
                .choices(&["error", "skip"])
                .fallback(Value::Text("error".into())),
        )
    }

    pub fn open(setup: &Setup) -> Result<Self> {
        setup.subscribe_passes()?;
        Ok(Self {
            skips: setup.option::<String>("missing")? == "skip",
            walks: BTreeMap::new(),
            counts: [0; 2],
            first_parting: None,
        })
    }

    /// Whether the first item has the tensor.
    pub fn has(tensor: &str) -> bool {
        recordings::read(FROM, 0, tensor, 0, 0).is_some()
    }

    pub fn begin_pass(&mut self, pass: &Pass) {
        let tokens = recordings::tokens(FROM, pass.item());
        let differs = |tokens: &Vec<u32>| tokens.iter().zip(pass.tokens()).position(|(&theirs, ours)| theirs != ours);
        let parted_at = tokens.as_ref().and_then(differs).map(|position| position as u32);
        self.walks.insert(
            pass.index(),
            Walk { tokens, parted_at, free_from: (pass.kind() == "free").then(|| pass.prompt_length()) },
        );
    }

    pub fn end_pass(&mut self, pass: &Pass) {
        self.walks.remove(&pass.index());
    }

    /// Calls `apply` with the place in `stretch` and the values of each row that is recorded.
    pub fn play(
        &mut self,
        stretch: &[Row],
        tensor: &str,
        width: usize,
        mut apply: impl FnMut(usize, &[f32]) -> Result,
    ) -> Result {
        let walk = self.walks.get_mut(&stretch[0].pass).ok_or("a row belongs to no open pass")?;
        let recorded = Self::read(stretch, tensor, width)?;
        for (index, &Row { item, position, token, .. }) in stretch.iter().enumerate() {
            let theirs = walk.tokens.as_ref().and_then(|tokens| tokens.get(position as usize));
            if theirs.is_some_and(|&theirs| theirs != token) {
                walk.parted_at = Some(walk.parted_at.map_or(position, |earlier| earlier.min(position)));
            }
            let fault = match (walk.parted_at.filter(|&parted_at| parted_at <= position), &recorded[index]) {
                (None, Some(values)) => {
                    self.counts[0] += 1;
                    apply(index, values)?;
                    continue;
                }
                (Some(parted_at), _) => {
                    format!("item {item} has another token at position {parted_at} than was recorded")
                }
                (None, None) => format!("the recording has no {tensor} for item {item}, position {position}"),
            };
            let went_its_way =
                walk.parted_at.zip(walk.free_from).is_some_and(|(parted, free)| (free..=position).contains(&parted));
            if !self.skips && !went_its_way {
                return Err(format!("{fault}: walk the recorded tokens with `record --follow`, or set missing=skip"));
            }
            self.counts[1] += 1;
            if let Some(parted_at) = walk.parted_at.filter(|&parted_at| parted_at <= position && !went_its_way) {
                self.first_parting.get_or_insert((item, parted_at));
            }
        }
        Ok(())
    }

    /// For each row of `stretch`, whatever its token.
    pub fn read(stretch: &[Row], tensor: &str, width: usize) -> Result<Vec<Option<Vec<f32>>>> {
        let Row { item, position: first, .. } = stretch[0];
        let mut rows = vec![None; stretch.len()];
        // A call returns only so much.
        let step = ((1 << 22) / width).max(1);
        for start in (0..stretch.len()).step_by(step) {
            let count = step.min(stretch.len() - start) as u32;
            let Some(found) = recordings::read(FROM, item, tensor, first + start as u32, count) else { break };
            if found.width as usize != width {
                return Err(format!("the recorded {tensor} is {} wide, and the model's {width}", found.width));
            }
            for (position, values) in found.positions.iter().zip(found.values.chunks_exact(width)) {
                rows[(position - first) as usize] = Some(values.to_vec());
            }
        }
        Ok(rows)
    }

    pub fn finish(&self) -> Result {
        match self.counts {
            [0, _] => return Err("it played back none of this run's rows".into()),
            [_, 0] => {}
            [played, skipped] => log(&format!("{skipped} rows were not recorded and are left alone; {played} were")),
        }
        if let Some((item, position)) = self.first_parting {
            log(&format!(
                "warning: item {item} has other tokens than the recording from position {position} on, and is left alone from there. `kengine patch` patches one prompt with another"
            ));
        }
        Ok(())
    }
}
