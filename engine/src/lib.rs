//! Checkpoints, model families, the forward pass and its backends.
//!
//! The engine knows nothing of WASM, commands or output files: whoever wants to look inside the
//! model implements [`Hooks`]. This crate is internal to kengine and its API is not stable.

mod architecture;
mod backend;
mod batch;
mod candle;
mod checkpoint;
mod cpu;
mod distribution;
mod families;
mod forward;
mod hooks;
pub mod hub;
pub mod interrupt;
mod inventory;
mod lens;
mod matrix;
mod memory;
mod model;
mod overview;
mod placement;
mod precision;
mod ranking;
mod recycling;
mod rope;
mod routing;
mod sampling;
mod text;
mod vigil;

pub use architecture::ModelInfo;
pub use batch::{Batch, CacheId, Context, Row, SavedState, Seat};
pub use checkpoint::{Checkpoint, Identity, Pruned, hex, write_sample};
pub use cpu::Kernel;
pub use distribution::Distribution;
pub use hooks::{Access, Hooks, NoHooks, Site, Stage};
pub use lens::Lens;
pub use matrix::Matrix;
pub use model::{LogitsSink, Model, Transfers};
pub use overview::{Inspection, Overview, inspect};
pub use placement::{Device, Placement};
pub use precision::{Operation, Precision, Precisions};
pub use ranking::{argmax, largest, top};
pub use routing::{Routing, Scores, Slot};
pub use sampling::{Sampler, Sampling};
pub use text::{ChatTemplate, TextSource, TextStream, Tokenizer};
