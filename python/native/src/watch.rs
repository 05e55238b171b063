//! Runs work on a thread of its own, while the calling thread shows its progress and listens for Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use kengine_base::{CancelToken, Reporter, Unit, printable};
use kengine_study::Session;
use pyo3::prelude::*;

use crate::errors::exception;

/// How often Python gets to handle its signals.
const TICK: Duration = Duration::from_millis(50);
/// A probe's pass hooks run on the work's thread, and a sandbox needs room there for its guest's stack.
const STACK_BYTES: usize = 8 << 20;

enum Event {
    Note(String),
    Begins { title: String, unit: Unit, done: u64, total: u64 },
    Reaches(u64),
    Ends,
    Outcome(Result<String>),
}

struct Messenger {
    events: Sender<Event>,
    /// This token stops only this work, even while it waits for its turn. The session's own stops whichever is running.
    unwanted: CancelToken,
    has_turn: AtomicBool,
}

impl Messenger {
    fn send(&self, event: Event) {
        // Nobody listens once the user has given up waiting.
        let _ = self.events.send(event);
    }
}

impl Reporter for Messenger {
    fn note(&self, message: &str) {
        self.send(Event::Note(printable(message)));
    }

    fn task_begins(&self, title: &str, unit: Unit, done: u64, total: u64) {
        self.send(Event::Begins { title: printable(title), unit, done, total });
    }

    fn task_reaches(&self, done: u64) {
        self.send(Event::Reaches(done));
    }

    fn task_ends(&self) {
        self.send(Event::Ends);
    }

    fn check_wanted(&self) -> Result<()> {
        self.unwanted.check()
    }
}

/// `turn` lets one piece of work at a time use the session. The first Ctrl-C waits until the work has closed its files,
/// and a second one leaves it to end by itself.
pub fn watch(
    watcher: &Bound<'_, PyAny>,
    session: &Session,
    turn: Arc<Mutex<()>>,
    work: impl FnOnce(&Session) -> Result<String> + Send + 'static,
) -> PyResult<String> {
    let (py, (sender, mut events)) = (watcher.py(), mpsc::channel());
    let messenger = Arc::new(Messenger { events: sender, unwanted: CancelToken::default(), has_turn: false.into() });
    let (own, reporting) = (messenger.clone(), session.with_reporter(messenger.clone()));
    std::thread::Builder::new().name("kengine-job".into()).stack_size(STACK_BYTES).spawn(move || {
        let _turn = turn.lock().unwrap_or_else(PoisonError::into_inner);
        reporting.cancel_token().reset();
        own.has_turn.store(true, Ordering::SeqCst);
        let attempt = std::panic::AssertUnwindSafe(|| own.check_wanted().and_then(|()| work(&reporting)));
        let outcome =
            std::panic::catch_unwind(attempt).unwrap_or_else(|_| Err(anyhow!("kengine has a bug, and panicked")));
        own.has_turn.store(false, Ordering::SeqCst);
        own.send(Event::Outcome(outcome));
    })?;

    let mut interruption = None;
    loop {
        let waiting: &mut Receiver<Event> = &mut events;
        let shown = match py.detach(move || waiting.recv_timeout(TICK)) {
            Ok(Event::Outcome(outcome)) => {
                return interruption.map_or_else(|| outcome.map_err(|error| exception(py, &error)), Err);
            }
            Ok(event) if interruption.is_none() => show(watcher, event),
            Err(RecvTimeoutError::Timeout) if interruption.is_some() => watcher.call_method0("interrupt").map(drop),
            _ => Ok(()),
        };
        if let Err(error) = shown.and_then(|()| py.check_signals()) {
            messenger.unwanted.cancel();
            if !messenger.has_turn.load(Ordering::SeqCst) || interruption.is_some() {
                return Err(error);
            }
            session.cancel_token().cancel();
            interruption = Some(error);
        }
    }
}

fn show(watcher: &Bound<'_, PyAny>, event: Event) -> PyResult<()> {
    match event {
        Event::Note(message) => watcher.call_method1("note", (message,)),
        Event::Begins { title, unit, done, total } => {
            watcher.call_method1("begin", (title, format!("{unit:?}"), done, total))
        }
        Event::Reaches(done) => watcher.call_method1("reach", (done,)),
        Event::Ends | Event::Outcome(_) => watcher.call_method0("end"),
    }
    .map(drop)
}
