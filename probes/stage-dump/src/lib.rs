//! Records a digest of every row at every stage, and on request the whole tensors.

mod vllm;

use std::collections::BTreeMap;

use kengine_probe::ColumnKind::{Float32, Float64, Text, Uint32};
use kengine_probe::{
    Access, Digest, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Setup, Table, Tensor, TensorFile,
    Value, export_probe, model, open_tensors,
};
use recorded::{LOGITS, PICKS, StageLog, positions, stretches, tensor_name};

struct StageDump {
    stages: Table,
    /// For each open pass, if whole tensors are wanted.
    files: BTreeMap<u32, TensorFile>,
    saves: bool,
    /// The others are saved as digests. `None` is all.
    whole_layers: Option<Vec<u32>>,
    log: Option<StageLog>,
}

impl StageDump {
    /// The stages outside the layers go with the layer next to them.
    fn is_whole(&self, stage: &str, layer: Option<u32>) -> bool {
        let layer = || layer.unwrap_or_else(|| if stage.ends_with("embed") { 0 } else { model::layers() - 1 });
        stage == LOGITS || self.whole_layers.as_ref().is_none_or(|layers| layers.contains(&layer()))
    }
}

fn save_digests(file: &TensorFile, name: &str, digests: &[Digest], positions: &[i64]) {
    let figures: Vec<f32> = digests.iter().flat_map(|row| [row.sum as f32, row.sq as f32, row.max]).collect();
    let hashes: Vec<i64> = digests.iter().map(|row| row.hash.into()).collect();
    file.append(&format!("{name}.digest"), 3, &figures);
    file.append_integers(&format!("{name}.hash"), None, &hashes);
    file.append_integers(&format!("{name}.positions"), None, positions);
}

impl Probe for StageDump {
    fn describe() -> Manifest {
        let stages = "The stages to record, or `all`, `logits`, and gradients such as `grad.moe_out`; all but `attn_picks` if left out";
        let whole = "Also save the tensors, in one safetensors file for each pass";
        let whole_layers = "With `whole`, the layers to save whole; the others are saved as digests";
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
        .option(OptionSpec::new("whole-layers", OptionKind::Integers, whole_layers))
        .option(StageLog::option())
        .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let layers: Option<Vec<u32>> = setup.option("layers")?;
        let usual = || model::stages().into_iter().filter(|stage| stage != PICKS).collect();
        for stage in setup.option::<Option<Vec<String>>>("stages")?.unwrap_or_else(usual) {
            match stage.as_str() {
                "all" => (model::stages().iter())
                    .try_for_each(|stage| setup.subscribe_stage(stage, layers.as_deref(), Access::Read))?,
                LOGITS => setup.subscribe_logits(Access::Read)?,
                stage => setup.subscribe_stage(stage, layers.as_deref(), Access::Read)?,
            }
        }
        let (saves, whole_layers) = (setup.option("whole")?, setup.option::<Option<Vec<u32>>>("whole-layers")?);
        if let Some(layer) = whole_layers.iter().flatten().find(|&&layer| layer >= model::layers()) {
            return Err(format!("layer {layer} does not exist: the model has layers 0 to {}", model::layers() - 1));
        }
        if saves {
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
        let (stages, log) = (Table::open("stages", &columns)?, StageLog::open(setup)?);
        Ok(Self { stages, files: BTreeMap::new(), saves, whole_layers, log })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        if self.saves {
            self.files.insert(pass.index(), open_tensors(&format!("pass-{}", pass.index()))?);
        }
        self.log.iter_mut().for_each(|log| log.begin_pass(pass));
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.files.remove(&pass.index());
        self.log.iter_mut().for_each(|log| log.end_pass(pass));
        Ok(())
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        let (rows, digests) = (values.rows(), values.digest());
        for (row, digest) in rows.iter().zip(&digests) {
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
        for stretch in stretches(&rows) {
            let (first, count, rows) = (stretch.start as u32, stretch.len() as u32, &rows[stretch.clone()]);
            match self.files.get(&rows[0].pass) {
                Some(file) if self.is_whole(stage, layer) => {
                    values.save(first, count, file, &tensor_name(layer, stage))
                }
                Some(file) => save_digests(file, &tensor_name(layer, stage), &digests[stretch], &positions(rows)),
                None => {}
            }
            if let Some((log, (layer, tag))) = self.log.as_mut().zip(vllm::label(stage, layer)) {
                log.add(rows, layer, &vllm::line(tag, values.read(first, count)));
            }
        }
        Ok(())
    }

    fn logits(&mut self, logits: &Tensor) -> Result {
        self.stage(LOGITS, None, logits)
    }
}

export_probe!(StageDump);
