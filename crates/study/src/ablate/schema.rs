//! The two versions of colibri's output.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schema {
    One,
    Two,
}

impl Schema {
    pub(super) fn name(self) -> &'static str {
        if self == Self::One { "coli-ablate/1" } else { "coli-ablate/2" }
    }
}
