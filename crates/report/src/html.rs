//! Escapes untrusted text for the page.

use kengine_base::printable;

/// Makes text safe between tags. It is not safe in an attribute.
pub(crate) fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
