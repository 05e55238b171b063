//! Records a digest of every row at every stage, and on request the whole tensors.

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Float32, Float64, Text, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Setup, Table, Tensor, TensorFile, Value,
    export_probe, model, open_tensors,
};

/// Not a stage of the model, but recorded like one.
const LOGITS: &str = "logits";

struct StageDump {
    stages: Table,
    /// For each open pass, if whole tensors are wanted.
    files: BTreeMap<u32, TensorFile>,
}

impl Probe for StageDump {
    fn describe() -> Manifest {
        let stages = "The stages to record, and `logits`; all stages if left out";
        let whole = "Also save the tensors, in one safetensors file for each pass";
        Manifest::new(
            "stage-dump",
            env!("CARGO_PKG_VERSION"),
            "Records a digest of each token at each stage, or the whole tensors",
        )
        .reads(Hook::Pass)
        .reads(Hook::Stage)
        .reads(Hook::Logits)
        .option(OptionSpec::new("stages", OptionKind::Texts, stages))
        .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to record; all if left out"))
        .option(OptionSpec::new("whole", OptionKind::Boolean, whole).fallback(Value::Boolean(false)))
        .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let layers: Option<Vec<u32>> = setup.option("layers")?;
        for stage in setup.option::<Option<Vec<String>>>("stages")?.unwrap_or_else(model::stages) {
            match stage.as_str() {
                LOGITS => setup.subscribe_logits(Access::Read)?,
                stage => setup.subscribe_stage(stage, layers.as_deref(), Access::Read)?,
            }
        }
        if setup.option("whole")? {
            setup.subscribe_passes()?;
        }
        let columns = [
            ("item", Uint32),
            ("position", Uint32),
            ("layer", Uint32),
            ("stage", Text),
            ("sum", Float64),
            ("sq", Float64),
            ("max", Float32),
            ("hash", Uint32),
            ("pass", Uint32),
        ];
        Ok(Self { stages: Table::open("stages", &columns)?, files: BTreeMap::new() })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        self.files.insert(pass.index(), open_tensors(&format!("pass-{}", pass.index()))?);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.files.remove(&pass.index());
        Ok(())
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        let rows = values.rows();
        for (row, digest) in rows.iter().zip(values.digest()) {
            self.stages.push(&[
                row.item.into(),
                row.position.into(),
                layer.into(),
                stage.into(),
                digest.sum.into(),
                digest.sq.into(),
                digest.max.into(),
                digest.hash.into(),
                row.pass.into(),
            ])?;
        }
        let mut first = 0;
        for same_pass in rows.chunk_by(|a, b| a.pass == b.pass) {
            if let Some(file) = self.files.get(&same_pass[0].pass) {
                let name = layer.map_or(stage.to_owned(), |layer| format!("layers.{layer}.{stage}"));
                values.save(first, same_pass.len() as u32, file, &name);
            }
            first += same_pass.len() as u32;
        }
        Ok(())
    }

    fn logits(&mut self, logits: &Tensor) -> Result {
        self.stage(LOGITS, None, logits)
    }
}

export_probe!(StageDump);
