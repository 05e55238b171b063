//! A progress bar on a terminal, and an occasional line in a log.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use kengine_base::Unit;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Task {
    bar: ProgressBar,
    status: Arc<Mutex<Status>>,
    /// Dropping this ends the thread that writes the log's lines.
    _logging: mpsc::Sender<()>,
}

struct Status {
    unit: Unit,
    total: u64,
    done: u64,
    /// The amount that was done, and the time, when the task began.
    start: (u64, Instant),
    /// The same after the first step, which may have read the weights from the disk and so says little of the pace.
    after_first_step: Option<(u64, Instant)>,
    estimate: Estimate,
}

enum Estimate {
    /// The time left follows from the amounts done so far, and was last worked out to be this.
    ByPace(Option<Duration>),
    /// The task gives its own.
    Given(Option<Duration>),
}

fn locked(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Task {
    pub fn new(title: String, unit: Unit, done: u64, total: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_prefix(title.clone());
        let (start, estimate) = ((done, Instant::now()), Estimate::ByPace(None));
        let status = Arc::new(Mutex::new(Status { unit, total, done, start, after_first_step: None, estimate }));
        let (logging, ended) = mpsc::channel();
        if bar.is_hidden() {
            let status = status.clone();
            // One step of a large model can take minutes, so the lines do not wait for steps. Progress is not worth
            // failing for, so neither a thread that cannot start nor a line that cannot be written is an error.
            let _ = std::thread::Builder::new().name("progress".into()).spawn(move || {
                while ended.recv_timeout(LOG_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    let line = format!("{title}: {}\n", locked(&status).describe());
                    let _ = std::io::stderr().write_all(line.as_bytes());
                }
            });
        }
        let task = Self { bar, status, _logging: logging };
        task.reach(done);
        task
    }

    pub fn suspend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }

    pub fn need(&self, left: Option<Duration>) {
        locked(&self.status).estimate = Estimate::Given(left);
    }

    pub fn reach(&self, done: u64) {
        let mut status = locked(&self.status);
        status.reach(done);
        if !self.bar.is_hidden() {
            self.bar.set_position(done);
            self.bar.set_message(status.describe());
        }
    }
}

impl Status {
    fn reach(&mut self, done: u64) {
        self.done = done;
        if let Estimate::ByPace(left) = &mut self.estimate {
            let (done_then, then) = self.after_first_step.unwrap_or(self.start);
            let pace = then.elapsed().as_secs_f64() / done.saturating_sub(done_then) as f64;
            *left = Duration::try_from_secs_f64(pace * self.total.saturating_sub(done) as f64).ok();
        }
        if done > self.start.0 {
            self.after_first_step.get_or_insert((done, Instant::now()));
        }
    }

    fn describe(&self) -> String {
        let Self { done, total, .. } = *self;
        let amount = match self.unit {
            Unit::Bytes => format!("{} of {}", HumanBytes(done), HumanBytes(total)),
            Unit::Items => format!("{done} of {total} items"),
            Unit::Tokens => format!("{done} of {total} tokens"),
            Unit::TokensAtMost => format!("{done} of at most {total} tokens"),
            Unit::Work => format!("{:.0}%", (100.0 * done as f64 / total.max(1) as f64).floor()),
        };
        match self.estimate {
            Estimate::ByPace(Some(left)) | Estimate::Given(Some(left)) => {
                format!("{amount}, {} left", HumanDuration(left))
            }
            _ => amount,
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
