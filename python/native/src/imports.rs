//! The functions that a probe imports, by their names in the WIT.

use kengine_host::in_process::host::{HostCandidates, HostPass, HostRouting, HostSetup, HostTensor, HostVector};
use kengine_host::in_process::model::Host as HostModel;
use kengine_host::in_process::output::{Host as HostOutput, HostByteStream, HostTable, HostTensorFile};
use kengine_host::in_process::recordings::Host as HostRecordings;
use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::conversion::{FromPython, ToPython};
use crate::guest::Host;

/// Each argument's type follows from the host's function, so the table only names the arguments.
macro_rules! imports {
    ($($owner:literal: $functions:ident { $($function:ident($($argument:ident),*))* })*) => {
        pub fn call<'py>(host: &Host, name: &str, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
            let (py, mut arguments) = (arguments.py(), arguments.iter());
            let mut next = || arguments.next().ok_or_else(|| PyTypeError::new_err(format!("{name} lacks an argument")));
            match name {
                $($(concat!($owner, ".", stringify!($function)) => {
                    $(let $argument = FromPython::read(&next()?)?;)*
                    host.with_state(|state| $functions::$function(state, $($argument),*))?.write(py)
                })*)*
                _ => Err(PyAttributeError::new_err(format!("the probe interface has no {name}"))),
            }
        }
    };
}

imports! {
    "model": HostModel { fact(key) token_text(token) logits(rows) }
    "output": HostOutput { open_table(name, columns) open_stream(name) open_tensors(name) }
    "recordings": HostRecordings { item_count(from) tokens(from, item) read(from, item, tensor, first, count) }
    "table": HostTable { append(table, columns) drop(table) }
    "stream": HostByteStream { append_text(stream, text) drop(stream) }
    "tensors": HostTensorFile { append(file, name, width, values) append_integers(file, name, width, values) drop(file) }
    "vector": HostVector { new(values) zeros(width) read(vector) drop(vector) }
    "setup": HostSetup {
        get_option(setup, name) read_file(setup, name) subscribe_passes(setup) subscribe_logits(setup, access)
        subscribe_scores(setup, layers, access) subscribe_routing(setup, layers, access)
        subscribe_contribution(setup, layers, experts, access) subscribe_stage(setup, stage, layers, access)
    }
    "pass": HostPass {
        index(pass) item(pass) item_id(pass) kind(pass) prompt_length(pass) tokens(pass) labels(pass) get_option(pass, name)
    }
    "tensor": HostTensor {
        row_count(tensor) width(tensor) rows(tensor) read(tensor, first, count) read_bytes(tensor, first, count)
        write(tensor, first, values) scale(tensor, rows, factor) top(tensor, row, count) lens(tensor, first, count, best)
        summarize(tensor) digest(tensor) dump(tensor, first, count, to) save(tensor, first, count, to, name)
        sum(tensor, rows) mean(tensor, rows) sum_into(tensor, rows, total) dot(tensor, rows, other)
        add(tensor, rows, other, factors)
    }
    "candidates": HostCandidates { chosen(own, row) exclude(own, rows, experts) force(own, rows, experts) }
    "routing": HostRouting {
        row_count(routing) top_k(routing) rows(routing) experts(routing) weights(routing) logits(routing) scores(routing)
        write(routing, first, experts, weights) select(routing, first, experts) without(routing, row, expert)
        weigh(routing, row, experts) stand_by(routing, row, experts)
    }
}
