//! Conversion between text and token ids: tokenizers and chat templates.

mod chat;
mod gguf;
mod python;
mod source;
mod special_tokens;
mod stream;
mod tiktoken;
mod tokenizer;
mod words;

pub use chat::ChatTemplate;
pub(crate) use gguf::end_tokens as gguf_end_tokens;
pub use source::TextSource;
pub use stream::{TextStream, TokenStream};
pub use tokenizer::Tokenizer;

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
/// This file is read only if there is no `tokenizer.json`.
pub const TIKTOKEN_FILE: &str = "tiktoken.model";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const ADDED_TOKENS_FILE: &str = "added_tokens.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// The files that this module reads. A checkpoint may lack any of them.
pub const TEXT_FILES: [&str; 6] =
    [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE];
