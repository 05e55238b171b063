//! How a job tells the user what is going on. Any text here may hold control codes.

use kengine_engine::hub;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Items,
    /// Only the share that is done means something.
    Work,
}

pub trait Reporter: Send + Sync {
    fn note(&self, message: &str);

    /// `done` is what an earlier attempt left finished.
    fn task_begins(&self, title: &str, unit: Unit, done: u64, total: u64);
    fn task_reaches(&self, done: u64);
    fn task_ends(&self);
}

pub(crate) struct DownloadProgress<'a>(pub &'a dyn Reporter);

impl hub::Progress for DownloadProgress<'_> {
    fn download_begins(&mut self, file: &str, total_bytes: u64) {
        self.0.task_begins(&format!("Downloading {file}"), Unit::Bytes, 0, total_bytes);
    }

    fn download_reaches(&mut self, bytes: u64) {
        self.0.task_reaches(bytes);
    }

    fn download_ends(&mut self) {
        self.0.task_ends();
    }

    fn note(&mut self, message: &str) {
        self.0.note(message);
    }
}
