//! Python's `json` module writes `NaN` and `Infinity`, which are not JSON.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Strings are matched too, so that the same words inside one are passed over.
static STRING_OR_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("the pattern is valid"));

/// Replaces each `NaN`, `Infinity` and `-Infinity` outside a string by the JSON that `spell` gives for it.
pub fn replace_non_finite(json: &str, spell: impl Fn(&str) -> String) -> Cow<'_, str> {
    if !json.contains("NaN") && !json.contains("Infinity") {
        return json.into();
    }
    let replace = |found: &Captures| if found[0].starts_with('"') { found[0].to_owned() } else { spell(&found[0]) };
    STRING_OR_NON_FINITE.replace_all(json, replace)
}
