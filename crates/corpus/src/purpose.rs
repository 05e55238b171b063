//! What a job does with its items, which decides how they are read.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The item is a prompt, and the context must have `room` for that many generated tokens.
    Generate {
        room: usize,
    },
    Score,
    /// The item is a prompt with a donor, a target and a contrast.
    Patch,
}
