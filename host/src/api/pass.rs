use anyhow::{Result, bail};
use wasmtime::component::Resource;

use super::NOT_LENT;
use crate::bindings::host::{HostPass, Pass as Handle};
use crate::state::{Lent, State};
use crate::{Pass, Value};

impl State {
    fn pass(&self) -> Result<&Pass> {
        let Lent::Pass(pass) = &self.lent else { bail!(NOT_LENT) };
        Ok(pass)
    }
}

impl HostPass for State {
    fn index(&mut self, _: Resource<Handle>) -> Result<u32> {
        Ok(self.pass()?.index)
    }

    fn item(&mut self, _: Resource<Handle>) -> Result<u32> {
        Ok(self.pass()?.item)
    }

    fn item_id(&mut self, _: Resource<Handle>) -> Result<String> {
        Ok(self.pass()?.item_id.clone())
    }

    fn kind(&mut self, _: Resource<Handle>) -> Result<String> {
        Ok(self.pass()?.kind.name().into())
    }

    fn prompt_length(&mut self, _: Resource<Handle>) -> Result<u32> {
        Ok(self.pass()?.prompt_length as u32)
    }

    fn tokens(&mut self, _: Resource<Handle>) -> Result<Vec<u32>> {
        Ok(self.pass()?.tokens.clone())
    }

    fn labels(&mut self, _: Resource<Handle>) -> Result<Vec<(String, String)>> {
        Ok(self.pass()?.labels.clone())
    }

    fn get_option(&mut self, _: Resource<Handle>, name: String) -> Result<Option<Value>> {
        Ok(self.settings.value(&name, Some(self.pass()?))?.cloned())
    }

    fn drop(&mut self, _: Resource<Handle>) -> Result<()> {
        Ok(())
    }
}
