//! A probe that is a Python object, and the host that it calls.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Error, Result, anyhow};
use kengine_base::ErrorKind;
use kengine_host::in_process::{Call, InProcess, SharedState, State, types};
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::conversion::FromPython;
use crate::imports;
use crate::view::{Loan, View};

/// What the probe has done during one call.
#[derive(Default)]
struct Conduct {
    loan: Option<Loan>,
    /// The first misuse. It fails the call even if the probe catches the exception, as a trap would in the sandbox.
    misuse: Option<Error>,
}

#[pyclass(frozen, module = "kengine._native")]
pub struct Host {
    state: SharedState,
    conduct: Mutex<Conduct>,
}

impl Host {
    fn conduct(&self) -> MutexGuard<'_, Conduct> {
        self.conduct.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `work` must run no Python code, since a finaliser might call the host while it is locked.
    pub fn with_state<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> PyResult<T> {
        let outcome = work(&mut self.state.lock());
        outcome.map_err(|error| {
            let message = format!("{error:#}");
            self.conduct().misuse.get_or_insert(error);
            PyRuntimeError::new_err(message)
        })
    }
}

#[pymethods]
impl Host {
    /// Calls a function of the WIT, such as `tensor.read`. A resource is passed as its handle.
    #[pyo3(signature = (name, *arguments))]
    fn call<'py>(&self, name: &str, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        imports::call(self, name, arguments)
    }

    fn view(&self) -> PyResult<View> {
        self.with_state(|state| self.conduct().loan.get_or_insert_default().view(state))
    }
}

/// A `Guest` of `python/kengine/_guest.py`.
pub struct Guest(pub Py<PyAny>);

/// Gives one of the model's threads a lasting thread state. Python would otherwise map a new stack of frames for each
/// call of a hook, which takes longer than a short hook does. The state is freed when the interpreter ends.
#[allow(unsafe_code)]
fn keep_thread_state(_attached: Python<'_>) {
    thread_local!(static IS_KEPT: Cell<bool> = const { Cell::new(false) });
    if !IS_KEPT.replace(true) {
        // SAFETY: the thread is attached, so this only raises the count of its state's users, and takes no lock.
        unsafe { pyo3::ffi::PyGILState_Ensure() };
    }
}

fn failure(py: Python<'_>, error: PyErr) -> Error {
    if error.is_instance_of::<PyKeyboardInterrupt>(py) {
        return ErrorKind::Interrupted.error("interrupted");
    }
    anyhow!(error.value(py).to_string())
}

impl InProcess for Guest {
    fn describe(&self) -> Result<types::Manifest> {
        Python::attach(|py| {
            let manifest = self.0.bind(py).call_method0("describe").and_then(|manifest| FromPython::read(&manifest));
            manifest.map_err(|error| ErrorKind::Probe.error(failure(py, error).to_string()))
        })
    }

    fn call(&self, call: &Call, state: &SharedState) -> Result<()> {
        Python::attach(|py| {
            if !matches!(call, Call::Configure | Call::BeginPass | Call::EndPass | Call::Finish) {
                keep_thread_state(py);
            }
            let (guest, method) = (self.0.bind(py), intern!(py, "call"));
            let started = || {
                if let Call::Configure = call {
                    guest.setattr("host", Host { state: state.clone(), conduct: Mutex::default() })?;
                }
                Ok(guest.getattr(intern!(py, "host"))?.cast_into::<Host>()?)
            };
            let host: Bound<Host> = started().map_err(|error| failure(py, error))?;
            let outcome = match call {
                Call::Configure => guest.call_method1(method, ("configure",)),
                Call::BeginPass => guest.call_method1(method, ("begin_pass",)),
                Call::EndPass => guest.call_method1(method, ("end_pass",)),
                Call::Scores { layer } => guest.call_method1(method, ("scores", layer)),
                Call::Routing { layer } => guest.call_method1(method, ("routing", layer)),
                Call::Contribution { layer, expert } => guest.call_method1(method, ("contribution", layer, expert)),
                Call::Stage { stage, layer } => guest.call_method1(method, ("stage", stage, layer)),
                Call::Logits => guest.call_method1(method, ("logits",)),
                Call::Finish => guest.call_method1(method, ("finish",)),
            };
            let outcome = outcome.map(drop).map_err(|error| failure(py, error));
            let Conduct { loan, misuse } = std::mem::take(&mut *host.get().conduct());
            let checked = loan.map_or(Ok(()), |loan| loan.end(&mut state.lock()));
            misuse.map_or(outcome, Err).and(checked)
        })
    }
}
