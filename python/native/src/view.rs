//! NumPy's view of a lent matrix.
//!
//! A hook that only reads gets a copy, because torch and some of NumPy write through a read-only array. In a hook that
//! writes, an array points straight at the engine's values. If one is still alive when its hook ends, the view takes
//! over that memory and the engine goes on with a copy, so the array never dangles and no longer affects the model.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use kengine_engine::{Access, Matrix};
use kengine_host::in_process::State;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The object that an array keeps as its base.
#[pyclass(frozen, module = "kengine._native")]
pub struct View {
    address: usize,
    shape: (usize, usize),
    access: Access,
    _owner: Arc<OnceLock<Matrix>>,
}

#[pymethods]
impl View {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "shape"), self.shape)?;
        interface.set_item(intern!(py, "typestr"), "=f4")?;
        interface.set_item(intern!(py, "data"), (self.address, self.access == Access::Read))?;
        Ok(interface)
    }
}

/// The views of one call of a hook.
#[derive(Default)]
pub struct Loan(Arc<OnceLock<Matrix>>);

impl Loan {
    pub fn view(&self, state: &mut State) -> Result<View> {
        let (matrix, access) = state.lent_matrix()?;
        let mut copy = (access == Access::Read).then(|| matrix.clone());
        let shape = (matrix.row_count(), matrix.width());
        let address = copy.as_mut().unwrap_or(matrix).values_mut().as_mut_ptr().expose_provenance();
        let owner = copy.map_or_else(|| self.0.clone(), |copy| Arc::new(copy.into()));
        Ok(View { address, shape, access, _owner: owner })
    }

    /// Must be called before the hook returns, however it ended. It also checks what was written through the views.
    pub fn end(self, state: &mut State) -> Result<()> {
        let (matrix, access) = state.lent_matrix()?;
        if Arc::strong_count(&self.0) > 1 {
            // Moving a matrix leaves its values where they are.
            self.0.get_or_init(|| std::mem::replace(matrix, matrix.clone()));
        }
        if access == Access::Write { state.check_lent() } else { Ok(()) }
    }
}
