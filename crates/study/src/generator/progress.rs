//! A generation's progress in tokens. A generated token costs far more than one of a prompt, so each has its own pace.

use std::time::Duration;

use kengine_base::{Reporter, Unit};

use crate::pace::Pace;

#[derive(Default)]
pub(super) struct Progress {
    total: usize,
    prompt_tokens_left: usize,
    /// The tokens that are still to be generated if no item meets an end token.
    new_tokens_left: usize,
    items_left: usize,
    generated: usize,
    items_ended: usize,
    items_ended_early: usize,
    /// The pace of rows in the steps that hold any prompt token.
    prefill: Pace,
    decode: Pace,
}

impl Progress {
    /// Counts an item that will stop at the length `limit`, or sooner.
    pub fn expect(&mut self, prompt_length: usize, limit: usize) {
        self.total += limit;
        self.prompt_tokens_left += prompt_length;
        self.new_tokens_left += limit - prompt_length;
        self.items_left += 1;
    }

    pub fn begin(&self, reporter: &dyn Reporter) {
        reporter.task_begins("Generating", Unit::TokensAtMost, 0, self.total as u64);
        reporter.task_needs(None);
    }

    pub fn add_step(&mut self, rows: usize, prompt_rows: usize, generated: usize, took: Duration) {
        if prompt_rows > 0 { &mut self.prefill } else { &mut self.decode }.add(rows as f64, took);
        self.prompt_tokens_left -= prompt_rows;
        self.new_tokens_left -= generated;
        self.generated += generated;
    }

    /// Counts an item that has ended, `unused` tokens short of its limit.
    pub fn end_item(&mut self, unused: usize) {
        self.new_tokens_left -= unused;
        self.items_left -= 1;
        self.items_ended += 1;
        self.items_ended_early += usize::from(unused > 0);
    }

    pub fn report(&self, reporter: &dyn Reporter) {
        reporter.task_needs(self.seconds_left().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()));
        reporter.task_reaches((self.total - self.prompt_tokens_left - self.new_tokens_left) as u64);
    }

    fn seconds_left(&self) -> Option<f64> {
        let new_tokens = self.expected_new_tokens();
        // Items with short answers end while others are still in prefill, so there may be no step that only decodes.
        let in_mixed_steps = || if self.items_ended > 0 { self.prefill.seconds_for(new_tokens) } else { None };
        let decoding = self.decode.seconds_for(new_tokens).or_else(in_mixed_steps)?;
        Some(self.prefill.seconds_for(self.prompt_tokens_left as f64)? + decoding)
    }

    /// Estimates the tokens still to be generated, taking each to be as likely to end its item as those so far were.
    fn expected_new_tokens(&self) -> f64 {
        let (at_most, items) = (self.new_tokens_left as f64, self.items_left as f64);
        if self.items_ended_early == 0 || self.items_left == 0 {
            return at_most;
        }
        let chance = self.items_ended_early as f64 / self.generated as f64;
        items * (1.0 - (1.0 - chance).powf(at_most / items)) / chance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_and_answers_have_their_own_pace_and_early_ends_shorten_the_estimate() {
        let mut progress = Progress::default();
        (0..3).for_each(|_| progress.expect(1000, 1201));
        progress.add_step(1000, 1000, 1, Duration::from_secs(5));
        assert_eq!(progress.seconds_left(), None);
        progress.add_step(1, 0, 1, Duration::from_millis(250));
        // Two prompts at 5 seconds each, and 601 tokens at a quarter of a second.
        assert_eq!(progress.seconds_left(), Some(10.0 + 150.25));
        // One of two tokens ended its item, so each of the other two items is expected to take two.
        progress.end_item(199);
        assert_eq!(progress.seconds_left(), Some(10.0 + 4.0 * 0.25));
    }
}
