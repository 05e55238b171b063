//! SHA-256 digests in hexadecimal, as kengine writes them.

use sha2::{Digest, Sha256};

/// Spells bytes in lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}
