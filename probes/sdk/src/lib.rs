//! Write a kengine probe in Rust: implement [`Probe`], name it in [`export_probe!`], and build a
//! `cdylib` for `wasm32-wasip2`. `docs/writing-probes.md` has a whole example.

mod glue;
mod manifest;
pub mod model;
mod options;
mod table;

mod bindings {
    wit_bindgen::generate!({
        path: "../../wit/v0.1.1",
        world: "full",
        pub_export_macro: true,
        export_macro_name: "export_bindings",
        additional_derives: [PartialEq],
    });
}

pub use bindings::kengine::probe::host::{Candidates, Pass, Routing, Setup, Tensor, Vector};
pub use bindings::kengine::probe::output::{ByteStream, TensorFile, log, open_stream, open_tensors};
pub use bindings::kengine::probe::recordings;
pub use bindings::kengine::probe::types::{
    Access, ColumnKind, Digest, Manifest, OptionKind, OptionSpec, Ranked, Row, Summary, Value,
};
pub use manifest::Hook;
pub use options::FromValue;
pub use table::{Cell, Table};

/// An error stops the run, with this message under the probe's name.
pub type Result<T = ()> = std::result::Result<T, String>;

/// A probe overrides the hooks that it subscribes to in [`Probe::configure`].
#[allow(unused_variables)]
pub trait Probe: Sized + 'static {
    /// The probe's name, options and hooks. There is no model yet.
    fn describe() -> Manifest;

    /// Reads options, subscribes, and opens outputs.
    fn configure(setup: &Setup) -> Result<Self>;

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        Ok(())
    }

    /// The router's raw logits, before top-k.
    fn scores(&mut self, layer: u32, logits: &Tensor, candidates: &Candidates) -> Result {
        Ok(())
    }

    /// Experts and weights, before the experts run.
    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        Ok(())
    }

    /// One expert's weighted output for the rows routed to it.
    fn contribution(&mut self, layer: u32, expert: u32, values: &Tensor) -> Result {
        Ok(())
    }

    /// `layer` is `None` for `embed` and `final_norm`.
    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        Ok(())
    }

    fn logits(&mut self, logits: &Tensor) -> Result {
        Ok(())
    }

    /// Called once after the last pass.
    fn finish(&mut self) -> Result {
        Ok(())
    }
}

/// For [`export_probe!`] alone.
#[doc(hidden)]
pub mod __private {
    pub use crate::bindings::*;
    pub use crate::glue::Exported;
}

/// Makes a [`Probe`] the one that this component exports.
#[macro_export]
macro_rules! export_probe {
    ($probe:ty) => {
        type KengineExportedProbe = $crate::__private::Exported<$probe>;
        $crate::__private::export_bindings!(KengineExportedProbe with_types_in $crate::__private);
    };
}
