//! The parts that an item can have, and which column of a data set holds each.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Id,
    Text,
    Prompt,
    Continuation,
    Messages,
    Choices,
    ChoiceLabels,
    Answer,
    Tools,
    Documents,
    Donor,
    Target,
    Contrast,
    Positions,
}

impl Role {
    const ALL: [Self; 14] = [
        Self::Id,
        Self::Text,
        Self::Prompt,
        Self::Continuation,
        Self::Messages,
        Self::Choices,
        Self::ChoiceLabels,
        Self::Answer,
        Self::Tools,
        Self::Documents,
        Self::Donor,
        Self::Target,
        Self::Contrast,
        Self::Positions,
    ];

    /// The name of the field that has this role unless the user names another.
    pub fn name(self) -> &'static str {
        match self {
            Self::Id => "id",
            Self::Text => "text",
            Self::Prompt => "prompt",
            Self::Continuation => "continuation",
            Self::Messages => "messages",
            Self::Choices => "choices",
            Self::ChoiceLabels => "choice_labels",
            Self::Answer => "answer",
            Self::Tools => "tools",
            Self::Documents => "documents",
            Self::Donor => "donor",
            Self::Target => "target",
            Self::Contrast => "contrast",
            Self::Positions => "positions",
        }
    }
}

/// A column that has a role, spelt `[SOURCE:]ROLE=COLUMN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Field {
    /// The label of the only source that this applies to.
    pub source: Option<String>,
    pub role: Role,
    /// A column's name, or a path into one with dots between its steps.
    pub column: String,
}

kengine_base::spelt_as_text!(Field);

impl FromStr for Field {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A source's label may hold `=` too, as in `split=test/part.parquet`.
        let at_sign = |(at, _): (usize, &str)| {
            let (before, column) = (&text[..at], &text[at + 1..]);
            let (source, name) = before.rsplit_once(':').map_or((None, before), |(source, name)| (Some(source), name));
            let role = Role::ALL.into_iter().find(|role| role.name() == name && !column.is_empty())?;
            Some(Self { source: source.map(str::to_owned), role, column: column.into() })
        };
        let roles = || format!("expected ROLE=COLUMN, where ROLE is one of {}", Role::ALL.map(Role::name).join(", "));
        text.match_indices('=').find_map(at_sign).with_context(roles)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.iter().try_for_each(|source| write!(f, "{source}:"))?;
        write!(f, "{}={}", self.role.name(), self.column)
    }
}
