//! Probes that run in the caller's own process, with no sandbox. Only the Python package makes them.
//!
//! Such a probe calls the very functions that a component imports, so its edits pass the same checks.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use kengine_engine::{Access, Matrix};
pub use wasmtime::component::Resource;

pub use crate::bindings::kengine::probe::{host, model, output, recordings, types};
pub use crate::call::Call;
pub use crate::state::State;
use crate::state::check_finite;

/// One object with state of its own. Unlike a component it has no throwaway instances, so it is never rehearsed.
pub trait InProcess: Send + Sync {
    fn describe(&self) -> Result<types::Manifest>;
    fn call(&self, call: &Call, state: &SharedState) -> Result<()>;
}

#[derive(Clone)]
pub struct SharedState(Arc<Mutex<State>>);

impl SharedState {
    pub(crate) fn new(state: State) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Gives direct access to the lent matrix, and says whether the probe may write to it. A caller that lets it do so
    /// must call [`Self::check_lent`] before the hook ends.
    pub fn lent_matrix(&mut self) -> Result<(&mut Matrix, Access)> {
        Ok((self.lent.matrix_mut()?, self.access))
    }

    pub fn check_lent(&self) -> Result<()> {
        let matrix = self.lent.matrix()?;
        matrix.first_non_finite_row().map_or(Ok(()), |row| check_finite(matrix.row(row), self.rows[row]))
    }
}
