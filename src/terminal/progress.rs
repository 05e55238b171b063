//! A progress bar on a terminal, and an occasional line in a log.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use kengine_study::Unit;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Task {
    bar: ProgressBar,
    title: String,
    unit: Unit,
    total: u64,
    done_at_start: u64,
    started: Instant,
    logged: Instant,
}

impl Task {
    pub fn new(title: String, unit: Unit, done: u64, total: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_prefix(title.clone());
        let now = Instant::now();
        let mut task = Self { bar, title, unit, total, done_at_start: done, started: now, logged: now };
        task.reach(done);
        task
    }

    pub fn suspend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }

    pub fn reach(&mut self, done: u64) {
        if !self.bar.is_hidden() {
            self.bar.set_position(done);
            self.bar.set_message(self.status(done));
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            // Progress is not worth failing for.
            let _ = writeln!(std::io::stderr(), "{}: {}", self.title, self.status(done));
        }
    }

    fn status(&self, done: u64) -> String {
        let amount = match self.unit {
            Unit::Bytes => format!("{} of {}", HumanBytes(done), HumanBytes(self.total)),
            Unit::Items => format!("{done} of {} items", self.total),
            Unit::Work => format!("{:.0}%", (100.0 * done as f64 / self.total.max(1) as f64).floor()),
        };
        let pace = self.started.elapsed().as_secs_f64() / done.saturating_sub(self.done_at_start) as f64;
        match Duration::try_from_secs_f64(pace * self.total.saturating_sub(done) as f64) {
            Ok(left) => format!("{amount}, {} left", HumanDuration(left)),
            Err(_) => amount,
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
