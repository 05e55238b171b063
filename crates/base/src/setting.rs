//! The settings that a message may tell the user to change.
//!
//! The libraries do not know how a user gives a setting. The front end says how to spell one, so that only the
//! command line's messages name flags.

use std::fmt;
use std::sync::OnceLock;

static SPELLING: OnceLock<fn(Setting) -> String> = OnceLock::new();

/// Chooses how this process's messages spell settings. Until then they use [`Setting::name`].
pub fn spell_with(spelling: fn(Setting) -> String) {
    SPELLING.get_or_init(|| spelling);
}

#[derive(Clone, Copy, Debug)]
pub struct Setting(pub &'static str);

impl Setting {
    /// The setting's name in snake case, such as `max_tokens`.
    pub fn name(self) -> String {
        self.0.to_lowercase()
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&SPELLING.get().map_or_else(|| self.name(), |spell| spell(*self)))
    }
}

macro_rules! settings {
    ($($name:ident)*) => {
        $(pub const $name: Setting = Setting(stringify!($name));)*
        /// A front end's tests check with this list that each setting exists there.
        pub const ALL: &[Setting] = &[$($name),*];
    };
}

settings! {
    ADD_BOS AGAINST AUDIT BATCH_TOKENS BY CANDIDATE_ARM CHAT CONFIRM DEVICE DRAWS EXPERTS FIELD FOLLOW FORCE FORMAT
    GOLDENS HELD_OUT INPUT INPUT_FORMAT JOIN JSON KEEP KL_DIVERGENCE_BASE LATENT_NORM_EPS LAYERS LIMIT
    LLAMA_PERPLEXITY MAX_TOKENS METHOD MODE MODEL OUT POSITIONS PRECISION
    PROBE PROBE_LOG_MIB PROBE_MEMORY_MIB PROBE_OUTPUT_MIB PROBE_TIMEOUT PROMPT PROXIES_ONLY RANDOM_SETS REFERENCE_ARM
    REMOVE REPAIR REPLACEMENT RESTART ROUNDS SAMPLES SCOPE SEED SET SHARD SHUFFLE SITES SKIP_INVALID STOP TEMPLATE_VAR TEXT_FIELD
    THREADS TOGETHER WINDOW
}
