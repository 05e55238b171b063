//! What wasmtime generates from the WIT.

wasmtime::component::bindgen!({
    path: "../wit/v0.1.1",
    world: "full",
    imports: { default: trappable },
    anyhow: true,
});

pub(crate) use exports::kengine::probe as hooks;
pub(crate) use kengine::probe::{host, model, output, recordings, types};

/// The version of the WIT that this host implements.
pub(crate) const WIT_VERSION: [u32; 3] = [0, 1, 1];

impl From<types::Access> for kengine_engine::Access {
    fn from(access: types::Access) -> Self {
        match access {
            types::Access::Read => Self::Read,
            types::Access::Write => Self::Write,
        }
    }
}
