//! `kengine._native`: the `kengine` command, and a session whose jobs and probes Python drives.
//!
//! The module is private to the Python package, and `python/kengine/_native.pyi` has its types.

mod conversion;
mod errors;
mod guest;
mod imports;
mod request;
mod session;
mod view;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

/// Runs the command line, and returns its exit status. `library` is this module's own file.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>, library: PathBuf) -> u8 {
    py.detach(|| kengine::main(words, Some(library)))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_class::<session::Session>()?;
    module.add_class::<guest::Host>()
}
