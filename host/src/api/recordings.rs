use anyhow::{Context, Result};

use super::MAX_VALUES;
use crate::bindings::recordings;
use crate::state::State;
use crate::{Recorded, Recording};

impl State {
    fn recording(&self, option: &str) -> Result<&dyn Recording> {
        self.model()?;
        let option = &self.settings.manifest.option(option)?.name;
        Ok(&**self.recordings.get(option).with_context(|| format!("its option {option} names no recording"))?)
    }
}

impl recordings::Host for State {
    fn item_count(&mut self, from: String) -> Result<u32> {
        Ok(self.recording(&from)?.item_count() as u32)
    }

    fn tokens(&mut self, from: String, item: u32) -> Result<Option<Vec<u32>>> {
        Ok(self.recording(&from)?.tokens(item as usize))
    }

    fn read(&mut self, from: String, item: u32, tensor: String, first: u32, count: u32) -> Result<Option<Recorded>> {
        self.recording(&from)?.read(item as usize, &tensor, first..first.saturating_add(count), MAX_VALUES)
    }
}
