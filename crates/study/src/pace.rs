//! How long one kind of work takes, as far as it has been timed.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
struct Timing {
    work: f64,
    seconds: f64,
}

/// The measured speed of one kind of work. The first step is kept apart, because it may have read the weights from the
/// disk and can be many times slower.
#[derive(Default)]
pub(crate) struct Pace {
    first: Option<Timing>,
    later: Timing,
}

impl Pace {
    pub fn add(&mut self, work: f64, took: Duration) {
        match self.first {
            None => self.first = Some(Timing { work, seconds: took.as_secs_f64() }),
            Some(_) => self.add_typical(work, took),
        }
    }

    /// Adds a step that is known not to have waited for the disk more than later ones will.
    pub fn add_typical(&mut self, work: f64, took: Duration) {
        self.later.work += work;
        self.later.seconds += took.as_secs_f64();
    }

    /// Returns the seconds that `work` will take, or `None` if no such work has been timed.
    pub fn seconds_for(&self, work: f64) -> Option<f64> {
        if work <= 0.0 {
            return Some(0.0);
        }
        let timing = [Some(self.later), self.first].into_iter().flatten().find(|timing| timing.work > 0.0)?;
        Some(work * timing.seconds / timing.work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_first_step_counts_only_until_there_is_a_second() {
        let mut pace = Pace::default();
        assert_eq!((pace.seconds_for(10.0), pace.seconds_for(0.0)), (None, Some(0.0)));
        pace.add(2.0, Duration::from_secs(16));
        assert_eq!(pace.seconds_for(10.0), Some(80.0));
        pace.add(2.0, Duration::from_secs(1));
        pace.add(6.0, Duration::from_secs(3));
        assert_eq!(pace.seconds_for(10.0), Some(5.0));
    }
}
