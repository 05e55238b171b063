//! The functions that a probe imports, one file for each resource of the WIT.

mod lens;
mod model;
mod output;
mod pass;
mod recordings;
mod routing;
mod setup;
mod tensor;
mod vector;
pub(crate) mod wasi;

use crate::bindings::{host, types};
use crate::state::{NOT_LENT, State};

/// Of one list that is returned to a probe.
const MAX_VALUES: usize = (128 << 20) / size_of::<f32>();

impl types::Host for State {}

impl host::Host for State {}

impl State {
    fn lent_rows(&self) -> Vec<types::Row> {
        (self.rows.iter())
            .map(|&kengine_engine::Row { pass, item, position, token }| types::Row { pass, item, position, token })
            .collect()
    }
}
