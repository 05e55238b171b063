//! What a probe may ask about the model.

use std::sync::Arc;

use kengine_engine::{Lens, ModelInfo, Tokenizer};

#[derive(Clone)]
pub struct ModelView {
    pub info: ModelInfo,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub lens: Arc<Lens>,
}
