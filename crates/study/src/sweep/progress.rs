//! A round's progress, and the time that it still needs.
//!
//! Work is counted in tokens of a plain run. The ablations have a pace of their own, since they may run in far
//! smaller batches than the baseline, and so are timed before any time is promised.

use std::time::{Duration, Instant};

use kengine_base::{Reporter, Unit};

use crate::pace::Pace;

/// A token of a plain run counts as this many steps of progress, since an ablation may cost a fraction of a token.
const STEPS: f64 = 1000.0;

/// The ablations are timed for this long before the one note that says how long the sweep will take.
const TRIAL: Duration = Duration::from_secs(10);

pub(super) struct Progress<'a> {
    reporter: &'a dyn Reporter,
    total: f64,
    baseline_left: f64,
    ablations_left: f64,
    /// The work of the rounds after this one.
    later: f64,
    baseline: Pace,
    ablations: Pace,
    /// When the work that has not been counted yet began.
    mark: Instant,
    spent_ablating: Duration,
    has_forecast: bool,
}

impl<'a> Progress<'a> {
    pub fn new(reporter: &'a dyn Reporter, later: f64) -> Self {
        Self {
            reporter,
            total: 0.0,
            baseline_left: 0.0,
            ablations_left: 0.0,
            later,
            baseline: Pace::default(),
            ablations: Pace::default(),
            mark: Instant::now(),
            spent_ablating: Duration::ZERO,
            has_forecast: false,
        }
    }

    /// Counts a group of items that is still due.
    pub fn expect(&mut self, baseline: f64, ablations: f64) {
        self.baseline_left += baseline;
        self.ablations_left += ablations;
    }

    /// Starts to report progress. `total` includes the work that an earlier attempt has done.
    pub fn begin(&mut self, title: &str, total: f64) {
        (self.total, self.mark) = (total, Instant::now());
        self.reporter.task_begins(title, Unit::Work, self.done(), (total * STEPS) as u64);
        self.reporter.task_needs(None);
    }

    pub fn ran_baseline(&mut self, work: f64) {
        let took = self.lap();
        self.baseline.add(work, took);
        self.baseline_left -= work;
        self.report();
    }

    /// Counts the work of the targets that have just finished. The time of a step that finished no target is counted
    /// with the next step that does.
    pub fn ran_ablations(&mut self, work: f64) {
        if work > 0.0 {
            let took = self.lap();
            // The baseline has read the weights, so even the first step is typical.
            self.ablations.add_typical(work, took);
            self.spent_ablating += took;
            self.ablations_left -= work;
            self.report();
        }
        if self.spent_ablating >= TRIAL {
            self.forecast();
        }
    }

    pub fn end_group(&mut self) {
        self.forecast();
    }

    fn lap(&mut self) -> Duration {
        std::mem::replace(&mut self.mark, Instant::now()).elapsed()
    }

    fn done(&self) -> u64 {
        ((self.total - self.baseline_left - self.ablations_left) * STEPS) as u64
    }

    fn seconds_left(&self) -> Option<f64> {
        Some(self.baseline.seconds_for(self.baseline_left)? + self.ablations.seconds_for(self.ablations_left)?)
    }

    fn report(&self) {
        self.reporter.task_needs(self.seconds_left().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()));
        self.reporter.task_reaches(self.done());
    }

    fn forecast(&mut self) {
        // A later round runs full batches on weights that have been read, so the faster pace is the nearer one.
        let later = [&self.baseline, &self.ablations]
            .into_iter()
            .filter_map(|pace| pace.seconds_for(self.later))
            .reduce(f64::min);
        let Some((own, later)) = self.seconds_left().zip(later) else { return };
        if std::mem::replace(&mut self.has_forecast, true) {
            return;
        }
        let time = match (own + later) as u64 {
            0..10 => return,
            seconds @ 10..120 => format!("{seconds} seconds"),
            seconds @ 120..7200 => format!("{} minutes", (seconds + 30) / 60),
            seconds => format!("{:.1} hours", seconds as f64 / 3600.0),
        };
        self.reporter
            .note(&format!("At this speed that takes about {time}. If it is stopped, the same command resumes."));
    }
}
