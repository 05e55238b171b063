//! Turns an error into the Python exception of its kind.

use kengine_base::{ErrorKind, printable};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

pub fn exception(py: Python<'_>, error: &anyhow::Error) -> PyErr {
    let message = printable(&format!("{error:#}"));
    let class = match ErrorKind::of(error) {
        ErrorKind::Input => "InputError",
        ErrorKind::Model => "ModelError",
        ErrorKind::Probe => "ProbeError",
        ErrorKind::Output => "OutputError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Interrupted => return PyKeyboardInterrupt::new_err(message),
    };
    let made = py.import("kengine._errors").and_then(|errors| errors.call_method1(class, (message,)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
