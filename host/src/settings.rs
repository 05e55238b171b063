//! The options of one probe in one run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use kengine_base::setting::SET;

use crate::{Manifest, Pass, RecordingOpener, Value};

/// All that an instance of the probe may ask about its options.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// The alias, or else the declared name.
    pub name: String,
    pub manifest: Manifest,
    pub values: BTreeMap<String, Value>,
    pub files: BTreeMap<String, Arc<Vec<u8>>>,
    pub recordings: BTreeMap<String, RecordingOpener>,
    /// The options that some pass sets.
    pub varying: BTreeSet<String>,
    /// The script that is attached to the component, which an interpreter reads from here.
    pub stdin: Bytes,
}

impl Settings {
    /// The pass's own value, or the run's, or the fallback.
    pub fn value<'a>(&'a self, key: &str, pass: Option<&'a Pass>) -> Result<Option<&'a Value>> {
        let spec = self.manifest.option(key)?;
        let own =
            pass.and_then(|pass| pass.options.iter().find(|option| option.probe == self.name && option.key == key));
        Ok(own.map(|option| &option.value).or(self.values.get(key)).or(spec.fallback.as_ref()))
    }

    /// Without a pass, the options that passes set are left for them.
    pub fn check_required(&self, pass: Option<&Pass>) -> Result<()> {
        let due = |key: &String| pass.is_some() || !self.varying.contains(key);
        for key in self
            .manifest
            .options
            .iter()
            .filter(|option| option.required)
            .map(|option| &option.name)
            .filter(|key| due(key))
        {
            ensure!(
                self.value(key, pass)?.is_some(),
                "probe {0} needs its option {key}: {SET} {0}.{key}=VALUE",
                self.name
            );
        }
        Ok(())
    }
}
