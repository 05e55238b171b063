//! The cache of a recurrent layer.
//!
//! A state cannot be wound back, and one for each position would be too large. A cache with history therefore keeps
//! every position's inputs, and a snapshot of the state every [`INTERVAL`] positions. An earlier state is made again
//! from the snapshot below it.

use anyhow::{Result, ensure};

use crate::architecture::MAX_TAPS;

/// The number of positions from one snapshot to the next. In Qwen3.5 the snapshots are then as large as the inputs.
pub(crate) const INTERVAL: usize = 64;

/// The state of all heads after some positions.
#[derive(Clone)]
pub(crate) struct State<Values> {
    pub positions: usize,
    /// `None` stands for the zeros that a sequence begins with.
    pub values: Option<Values>,
}

impl<Values> Default for State<Values> {
    fn default() -> Self {
        Self { positions: 0, values: None }
    }
}

/// `Values` and `Input` are a backend's handles, so clones share the states and the inputs.
#[derive(Clone)]
pub(crate) struct RecurrenceCache<Values, Input> {
    /// In a new fork this state lags behind the inputs, and catches up only if the layer runs.
    pub latest: State<Values>,
    /// The states after each whole interval, in a cache with history.
    pub snapshots: Vec<State<Values>>,
    first_input: usize,
    inputs: Vec<Input>,
}

impl<Values, Input> Default for RecurrenceCache<Values, Input> {
    fn default() -> Self {
        Self { latest: State::default(), snapshots: Vec::new(), first_input: 0, inputs: Vec::new() }
    }
}

impl<Values: Clone, Input: Clone> RecurrenceCache<Values, Input> {
    /// The latest state that has taken in no more than `positions`.
    pub fn state_within(&self, positions: usize) -> Result<State<Values>> {
        if self.latest.positions <= positions {
            return Ok(self.latest.clone());
        }
        let intervals = positions / INTERVAL;
        ensure!(self.first_input == 0 && intervals <= self.snapshots.len(), "the cache keeps no history to return to");
        Ok(self.snapshots[..intervals].last().cloned().unwrap_or_default())
    }

    pub fn input(&self, position: usize) -> &Input {
        &self.inputs[position - self.first_input]
    }

    /// The inputs of the `count` positions before `position`, or of fewer at the start of a sequence.
    pub fn inputs_before(&self, position: usize, count: usize) -> &[Input] {
        &self.inputs[position.saturating_sub(count) - self.first_input..position - self.first_input]
    }

    pub fn append(&mut self, inputs: impl Iterator<Item = Input>) {
        self.inputs.extend(inputs);
    }

    pub fn keep_last_inputs(&mut self, count: usize) {
        let dropped = self.inputs.len().saturating_sub(count);
        self.inputs.drain(..dropped);
        self.first_input += dropped;
    }

    pub fn fork(&self, positions: usize) -> Result<Self> {
        // The cache of a layer that is not recurrent has nothing to share.
        if self.first_input + self.inputs.len() == 0 {
            return Ok(Self::default());
        }
        let latest = self.state_within(positions)?;
        let first_input = latest.positions.saturating_sub(MAX_TAPS - 1).max(self.first_input);
        let inputs = self.inputs_before(positions, positions - first_input).to_vec();
        Ok(Self { latest, snapshots: Vec::new(), first_input, inputs })
    }
}
