//! Loads and sandboxes WASM probes, and connects them to the engine's hooks.
//!
//! Every edit that a probe makes is checked here or in the engine's routing, so a kernel never
//! sees a bad expert id or a NaN from a probe. This crate is internal to kengine and its API is
//! not stable.

mod api;
mod bindings;
mod call;
mod component_cache;
mod digest;
pub mod in_process;
mod instance;
mod limits;
mod log;
mod manifest;
mod model_view;
mod open_outputs;
mod options;
mod outputs;
mod pass;
mod probe;
mod probe_set;
mod recording;
mod runtime;
mod sandbox;
mod script;
mod settings;
mod source;
mod state;
mod subscriptions;
mod wasi;

pub use bindings::types::{Cells, Column, ColumnKind, ColumnSpec, OptionKind, OptionSpec, Value};

pub use digest::{Digest, digest};
pub use limits::Limits;
pub use manifest::{Hook, Manifest, check_probe_name};
pub use model_view::ModelView;
pub use options::parse_integers;
pub use outputs::{Discard, Outputs, TableWriter, TensorWriter};
pub use pass::{MAX_OPEN_PASSES, Pass, PassKind, PassOption};
pub use probe::Probe;
pub use probe_set::ProbeSet;
pub use recording::{Recorded, Recording, RecordingOpener};
pub use runtime::Runtime;
pub use script::attach_script;
pub use source::{Source, built_in_names, read_limited};
