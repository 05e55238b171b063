//! From files to input items. All items are checked and tokenised before any work, and wait in a temporary file.
//!
//! This crate is internal to kengine and its API is not stable.

mod chat;
mod choices;
mod collector;
mod corpus;
mod encoder;
mod fields;
mod formats;
mod groups;
mod input;
mod labels;
mod mapping;
mod names;
mod original;
mod patching;
mod purpose;
mod remarks;
mod sample;
mod source_reader;
mod tokenise;
mod turn;
mod values;
mod windows;

pub use corpus::{Corpus, Item};
pub use encoder::Encoder;
pub use groups::Group;
pub use input::{OpenInput, open_lines};
pub use original::Original;
pub use purpose::Purpose;
pub use tokenise::check_token;
