//! What a probe says about itself, once it has been checked.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use kengine_engine::Access;

use crate::bindings::types;
use crate::{OptionKind, OptionSpec};

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Pass,
    Scores,
    Routing,
    Contribution,
    Stage,
    Logits,
}

impl Hook {
    const ALL: [Self; 6] = [Self::Pass, Self::Scores, Self::Routing, Self::Contribution, Self::Stage, Self::Logits];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Scores => "scores",
            Self::Routing => "routing",
            Self::Contribution => "contribution",
            Self::Stage => "stage",
            Self::Logits => "logits",
        }
    }
}

/// Names become file names and column names, so they are kept to what is safe everywhere.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let valid = name.bytes().next().is_some_and(plain) && name.bytes().all(|byte| plain(byte) || b"_-".contains(&byte));
    let shown: String = name.chars().take(MAX_NAME_BYTES).collect();
    ensure!(
        valid && name.len() <= MAX_NAME_BYTES,
        "the {what} name \"{shown}\" must match [a-z0-9][a-z0-9_-]* and have at most {MAX_NAME_BYTES} characters"
    );
    Ok(())
}

pub fn check_probe_name(name: &str) -> Result<()> {
    ensure!(name != "kengine", "the probe name \"kengine\" is reserved");
    check_name("probe", name)
}

#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    pub about: String,
    pub options: Vec<OptionSpec>,
    /// The most that the probe may subscribe to.
    pub hooks: BTreeMap<Hook, Access>,
    pub row_local: bool,
}

impl Manifest {
    pub(crate) fn check(declared: types::Manifest) -> Result<Self> {
        let types::Manifest { name, version, about, options, hooks: uses, row_local } = declared;
        check_probe_name(&name)?;
        let mut names = BTreeSet::new();
        for option in &options {
            check_name("option", &option.name)?;
            ensure!(names.insert(&option.name), "the option {} is declared twice", option.name);
            check_option(option).with_context(|| format!("the option {}", option.name))?;
        }
        let mut hooks = BTreeMap::new();
        for declared in uses {
            let hook = Hook::ALL.into_iter().find(|hook| hook.name() == declared.hook);
            let hook = hook.with_context(|| format!("this kengine has no hook \"{}\"", declared.hook))?;
            // Nothing that the pass hook lends can be written.
            let access = if hook == Hook::Pass { Access::Read } else { declared.access.into() };
            hooks.entry(hook).and_modify(|known: &mut Access| *known = access.max(*known)).or_insert(access);
        }
        Ok(Self { name, version, about, options, hooks, row_local })
    }

    pub fn writes(&self) -> bool {
        self.hooks.values().any(|&access| access == Access::Write)
    }

    pub fn option(&self, name: &str) -> Result<&OptionSpec> {
        self.options.iter().find(|option| option.name == name).with_context(|| {
            let known: Vec<&str> = self.options.iter().map(|option| option.name.as_str()).collect();
            format!(
                "unknown option \"{name}\"; the probe has {}",
                if known.is_empty() { "none".into() } else { known.join(", ") }
            )
        })
    }
}

fn check_option(option: &OptionSpec) -> Result<()> {
    let is_text = matches!(option.kind, OptionKind::Text | OptionKind::Texts);
    ensure!(is_text || option.choices.is_empty(), "only text can have choices");
    if matches!(option.kind, OptionKind::File | OptionKind::Recording) {
        ensure!(!option.per_pass && option.fallback.is_none(), "a file can neither be per pass nor have a fallback");
    }
    option.fallback.as_ref().map_or(Ok(()), |fallback| option.check(fallback).context("its fallback"))
}
