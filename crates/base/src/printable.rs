//! Formats text and figures for people to read.

pub const NOT_MEASURED: &str = "-";

/// Makes text from users, models and probes safe to show. It spells out control codes, line breaks included, and the
/// marks that reorder text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Cuts a text to `most` characters, and marks the cut.
pub fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Puts a count before its noun, as in "1 item" or "2 items".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a figure to four significant digits. `None` means that the figure was not measured, and is shown differently
/// from NaN and infinity.
pub fn figure(value: impl Into<Option<f64>>) -> String {
    match value.into() {
        None => NOT_MEASURED.into(),
        Some(0.0) => "0".into(),
        Some(value) if (1e-3..1e6).contains(&value.abs()) => {
            format!("{value:.*}", (3.0 - value.abs().log10().floor()).max(0.0) as usize)
        }
        Some(value) => format!("{value:.3e}"),
    }
}

pub fn percent(share: impl Into<Option<f64>>) -> String {
    share.into().map_or(NOT_MEASURED.into(), |share: f64| format!("{:.1}%", 100.0 * share))
}
