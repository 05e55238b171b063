//! Conversion between text and token ids: tokenizers and chat templates.

mod chat;
mod gguf;
mod source;
mod tokenizer;

pub use chat::ChatTemplate;
pub use source::TextSource;
pub use tokenizer::{TextStream, Tokenizer};

const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";

/// The files that this module reads. A checkpoint may lack any of them.
pub const TEXT_FILES: [&str; 4] = [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE];
