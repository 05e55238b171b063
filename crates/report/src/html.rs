//! Puts untrusted text and data on the page, so that neither can become markup.

use std::{fmt, io};

use kengine_base::printable;
use serde::Serialize;

/// Makes text safe between tags. It is not safe in an attribute.
pub(crate) fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Writes JSON that is safe within a script element.
pub(crate) fn write_json(to: &mut fmt::Formatter<'_>, data: &impl Serialize) -> fmt::Result {
    serde_json::to_writer(WithoutTags(to), data).map_err(|_| fmt::Error)
}

/// In JSON a `<` can occur only inside a string, where escaping it keeps the data from closing its script element.
struct WithoutTags<'a, 'b>(&'a mut fmt::Formatter<'b>);

impl io::Write for WithoutTags<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // serde_json writes only whole characters.
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        self.0.write_str(&text.replace('<', r"\u003c")).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
