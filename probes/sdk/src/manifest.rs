//! Builders for what [`Probe::describe`](crate::Probe::describe) returns.

use crate::bindings::kengine::probe::types::HookUse;
use crate::{Access, Manifest, OptionKind, OptionSpec, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    Pass,
    Scores,
    Routing,
    Contribution,
    Stage,
    Logits,
}

impl Manifest {
    pub fn new(name: &str, version: &str, about: &str) -> Self {
        let (options, hooks) = (Vec::new(), Vec::new());
        Self { name: name.into(), version: version.into(), about: about.into(), options, hooks, row_local: false }
    }

    /// Lets the probe subscribe to `hook` for reading.
    pub fn reads(self, hook: Hook) -> Self {
        self.uses(hook, Access::Read)
    }

    /// Lets the probe subscribe to `hook` for reading and writing.
    pub fn writes(self, hook: Hook) -> Self {
        self.uses(hook, Access::Write)
    }

    fn uses(mut self, hook: Hook, access: Access) -> Self {
        let hook = match hook {
            Hook::Pass => "pass",
            Hook::Scores => "scores",
            Hook::Routing => "routing",
            Hook::Contribution => "contribution",
            Hook::Stage => "stage",
            Hook::Logits => "logits",
        };
        self.hooks.push(HookUse { hook: hook.into(), access });
        self
    }

    pub fn option(mut self, option: OptionSpec) -> Self {
        self.options.push(option);
        self
    }

    /// Promises that the probe's edits to a row depend on no other row.
    pub fn row_local(self) -> Self {
        Self { row_local: true, ..self }
    }
}

impl OptionSpec {
    /// An option that the user may leave out, and that is the same for all items.
    pub fn new(name: &str, kind: OptionKind, help: &str) -> Self {
        let (name, help) = (name.into(), help.into());
        Self { name, help, kind, fallback: None, required: false, choices: Vec::new(), per_pass: false }
    }

    pub fn fallback(self, value: Value) -> Self {
        Self { fallback: Some(value), ..self }
    }

    pub fn required(self) -> Self {
        Self { required: true, ..self }
    }

    pub fn choices(self, choices: &[&str]) -> Self {
        Self { choices: choices.iter().map(|&choice| choice.into()).collect(), ..self }
    }

    /// Lets an item set the option. Read it with [`Pass::option`](crate::Pass::option).
    pub fn per_pass(self) -> Self {
        Self { per_pass: true, ..self }
    }
}
