//! Checkpoints, model families, the forward pass and its backends.
//!
//! The engine does not depend on WASM, jobs, run folders or the hub: whoever wants to look inside the model implements
//! [`Hooks`]. The only files that it writes are checkpoints ([`Pruned`] and [`write_sample`]). Some of its error
//! messages suggest a setting to change, or a built-in probe to run.
//!
//! This crate is internal to kengine and its API is not stable.

mod adjoints;
mod architecture;
mod backend;
mod backward;
mod batch;
mod checkpoint;
mod cpu;
mod device_matrix;
mod distribution;
mod families;
mod formats;
mod forward;
mod gpu;
mod hooks;
mod inventory;
mod lens;
mod matrix;
mod memory;
mod model;
mod overview;
mod placement;
mod precision;
mod prediction;
mod ranking;
mod recurrence_cache;
mod recycling;
mod rope;
mod routing;
mod sampling;
mod spin_wait;
mod text;
mod visit;

pub use architecture::ModelInfo;
pub use backend::Traffic;
pub use backward::GoalSource;
pub use batch::{Batch, BatchRow, Cache, CacheId, Context, LogitsSink, Row, SavedState};
pub use checkpoint::{Checkpoint, Description, Identity, Pruned, write_sample};
pub use cpu::Kernel;
pub use device_matrix::DeviceMatrix;
pub use distribution::Distribution;
pub use formats::WeightFiles;
pub use hooks::{Access, Goal, Gradient, Hooks, Loss, NoHooks, Site, Stage, Variable};
pub use lens::Lens;
pub use matrix::Matrix;
pub use model::Model;
pub use overview::Overview;
pub use placement::{Device, Placement};
pub use precision::{Operation, Precision, Precisions};
pub use prediction::Prediction;
pub use ranking::{argmax, largest, top};
pub use routing::{Routing, Scores, Slot};
pub use sampling::{Sampler, Sampling};
pub use text::{ChatTemplate, TextSource, TextStream, TokenStream, Tokenizer};

/// What a caller must know about a checkpoint's files to fetch them.
pub mod files {
    pub use crate::checkpoint::companion_files;
    pub use crate::formats::gguf::{Header as GgufHeader, part_names as gguf_part_names};
    pub use crate::formats::{
        CONFIG_FILE, GENERATION_FILE, INDEX_FILE, QUANTISATION_FILE, SINGLE_FILE, indexed_bytes, shard_names,
        tower_shard_names,
    };
    pub use crate::text::{TEXT_FILES, TIKTOKEN_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};
}
