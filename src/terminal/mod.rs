//! All printing: results to stdout, and notes and progress to stderr.

pub mod numbers;
mod progress;

use std::io::{self, ErrorKind, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use kengine_base::{Reporter, Unit, printable, shortened};
use unicode_width::UnicodeWidthStr;

use progress::Task;

const MAX_LABEL_CHARACTERS: usize = 40;

#[derive(Default)]
struct State {
    task: Option<Task>,
    /// Whether streamed text has left the cursor inside a line.
    mid_line: bool,
    /// It is reported at the end, so that the job's files are still completed.
    output_error: Option<io::Error>,
}

impl State {
    fn around_progress(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        match &self.task {
            Some(task) => task.suspend(write),
            None => write(),
        }
    }

    fn write_out(&mut self, text: &str) {
        let outcome =
            self.around_progress(|| io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()));
        self.output_error = self.output_error.take().or(outcome.err());
        if !text.is_empty() {
            self.mid_line = !text.ends_with('\n');
        }
    }

    fn end_line(&mut self) {
        if self.mid_line {
            self.write_out("\n");
        }
    }
}

#[derive(Clone, Default)]
pub struct Terminal(Arc<Mutex<State>>);

impl Terminal {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn reporter(&self) -> Arc<dyn Reporter> {
        Arc::new(self.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lines of results. Text in them that is not our own must already be [`printable`].
    pub fn print(&self, lines: &str) {
        let mut state = self.state();
        state.end_line();
        state.write_out(&format!("{lines}\n"));
    }

    pub fn print_json(&self, value: &impl serde::Serialize) -> Result<()> {
        self.print(&serde_json::to_string_pretty(&kengine_store::to_json(value)?)?);
        Ok(())
    }

    /// A piece of a model's answer, which keeps its line breaks and tabs.
    pub fn stream(&self, text: &str) {
        let safe =
            |letter: char| if matches!(letter, '\n' | '\t') { letter.into() } else { printable(&letter.to_string()) };
        self.state().write_out(&text.chars().map(safe).collect::<String>());
    }

    pub fn note_results(&self, folder: &str) {
        self.note(&format!("Results are in {folder}. Open its report.html to see them."));
    }

    pub fn fail(&self, message: &str) {
        self.state().task = None;
        self.note(&format!("error: {message}"));
    }

    /// A reader that has had enough, such as `head`, is no failure.
    pub fn check_output(&self) -> Result<()> {
        let error = self.state().output_error.take().filter(|error| error.kind() != ErrorKind::BrokenPipe);
        error.map_or(Ok(()), Err).context("cannot write to stdout")
    }
}

impl Reporter for Terminal {
    fn note(&self, message: &str) {
        let mut state = self.state();
        state.end_line();
        // There is nowhere left to report that stderr is closed.
        let _ = state.around_progress(|| writeln!(io::stderr(), "{}", printable(message)));
    }

    fn outputs_opened(&self) {
        crate::signals::stop_gently();
    }

    fn task_needs(&self, left: Option<Duration>) {
        if let Some(task) = &self.state().task {
            task.need(left);
        }
    }

    fn task_begins(&self, title: &str, unit: Unit, done: u64, total: u64) {
        self.state().task = Some(Task::new(printable(title), unit, done, total));
    }

    fn task_reaches(&self, done: u64) {
        if let Some(task) = &self.state().task {
            task.reach(done);
        }
    }

    fn task_ends(&self) {
        self.state().task = None;
    }
}

/// Names a group of items for a table's cell. A long value is cut, and stands whole in the run folder.
pub fn group_name(label: &str, value: Option<&str>) -> String {
    let label = shortened(label, MAX_LABEL_CHARACTERS);
    value.map_or(format!("no {label}"), |value| format!("{label}={}", shortened(value, MAX_LABEL_CHARACTERS)))
}

/// Lays out rows of cells. `alignment` has a `<` or a `>` for each column.
pub fn columns<R: AsRef<[String]>>(rows: &[R], alignment: &str) -> String {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.as_ref().iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let layout: Vec<(char, usize)> =
        alignment.chars().enumerate().map(|(column, side)| (side, width(column))).collect();
    let line = |row: &Vec<String>| {
        let pad = |(cell, &(side, width)): (&String, &(char, usize))| {
            let padding = " ".repeat(width - cell.width());
            if side == '<' { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
        };
        row.iter().zip(&layout).map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
