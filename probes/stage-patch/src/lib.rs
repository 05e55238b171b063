//! Replaces stages by those of a recording, and notes how far they were from it.
//!
//! With every stage replaced, each operation works on the recorded run's own inputs, so that the
//! distance at its output is that operation's own error.

use kengine_probe::ColumnKind::{Float64, Text, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Setup, Table, Tensor, export_probe, log, model,
};
use recorded::{LOGITS, PICKS, Playback, stretches, tensor_name};

struct StagePatch {
    playback: Playback,
    /// Sorted. `None` is all.
    positions: Option<Vec<u32>>,
    patches: Table,
    has_changed: bool,
}

impl Probe for StagePatch {
    fn describe() -> Manifest {
        let about = "Replaces stages by those of a recording, and records how far they were from it";
        let stages = "The stages to replace, and `logits`; all that are recorded whole if left out";
        Playback::declare(
            Manifest::new("stage-patch", env!("CARGO_PKG_VERSION"), about),
            "A recording with whole stages",
        )
        .reads(Hook::Pass)
        .writes(Hook::Stage)
        .writes(Hook::Logits)
        .option(OptionSpec::new("stages", OptionKind::Texts, stages))
        .option(OptionSpec::new(
            "layers",
            OptionKind::Integers,
            "The layers to patch; all that are recorded if left out",
        ))
        .option(OptionSpec::new("positions", OptionKind::Integers, "The positions to patch; all if left out"))
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let (stages, layers) =
            (setup.option::<Option<Vec<String>>>("stages")?, setup.option::<Option<Vec<u32>>>("layers")?);
        let mut patches_any = false;
        for stage in stages.clone().unwrap_or_else(model::stages) {
            let has = |layer| Playback::has(&tensor_name(layer, &stage));
            let recorded = || (0..model::layers()).filter(|&layer| has(Some(layer))).collect::<Vec<u32>>();
            let is_outside = ["embed", "final_norm", LOGITS].contains(&stage.as_str());
            let is_wanted = match (&stages, &layers) {
                (None, Some(_)) if is_outside => false,
                _ if is_outside => has(None),
                _ => !recorded().is_empty(),
            };
            match stage.as_str() {
                _ if !is_wanted && stages.is_some() => return Err(format!("the recording has no whole {stage}")),
                _ if !is_wanted => continue,
                LOGITS => setup.subscribe_logits(Access::Write)?,
                _ => setup.subscribe_stage(&stage, Some(&layers.clone().unwrap_or_else(recorded)), Access::Write)?,
            }
            patches_any = true;
        }
        if !patches_any {
            return Err("the recording has no whole stages".into());
        }
        let mut positions: Option<Vec<u32>> = setup.option("positions")?;
        positions.iter_mut().for_each(|positions| positions.sort_unstable());
        let [item, position, layer, pass] = ["item", "position", "layer", "pass"].map(|name| (name, Uint32));
        let columns = [
            item,
            position,
            layer,
            ("stage", Text),
            ("distance", Float64),
            ("norm", Float64),
            pass,
            ("recorded_norm", Float64),
        ];
        Ok(Self {
            playback: Playback::open(setup)?,
            positions,
            patches: Table::open("patches", &columns)?,
            has_changed: false,
        })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        self.playback.begin_pass(pass);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.playback.end_pass(pass);
        Ok(())
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        let (rows, width, name) = (values.rows(), values.width() as usize, tensor_name(layer, stage));
        let is_wanted = |index: usize| {
            self.positions.as_ref().is_none_or(|positions| positions.binary_search(&rows[index].position).is_ok())
        };
        let whole = stretches(&rows).map(Vec::from_iter).collect::<Vec<_>>();
        let parts = whole.iter().flat_map(|stretch| stretch.split(|&index| !is_wanted(index)));
        for part in parts.filter(|part| !part.is_empty()) {
            self.playback.play(&rows[part[0]..][..part.len()], &name, width, |place, theirs| {
                let (index, row) = (part[place] as u32, rows[part[place]]);
                let ours = values.read(index, 1);
                let [distance, norm] =
                    if stage == PICKS { compare_picks(&ours, theirs) } else { compare(&ours, theirs) };
                // The engine takes no NaN or infinity, so such a row is only noted.
                if theirs.iter().all(|value| value.is_finite()) {
                    self.has_changed |= ours != theirs;
                    values.write(index, theirs);
                }
                self.patches.push(&[
                    row.item.into(),
                    row.position.into(),
                    layer.into(),
                    stage.into(),
                    distance.into(),
                    norm.into(),
                    row.pass.into(),
                    theirs.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().into(),
                ])
            })?;
        }
        Ok(())
    }

    fn logits(&mut self, logits: &Tensor) -> Result {
        self.stage(LOGITS, None, logits)
    }

    fn finish(&mut self) -> Result {
        self.playback.finish()?;
        if !self.has_changed {
            log("warning: the patch changed no value, since each patched row already equalled the recorded one");
        }
        Ok(())
    }
}

/// The Euclidean distance, and the norm of ours.
fn compare(ours: &[f32], theirs: &[f32]) -> [f64; 2] {
    let (mut distance, mut norm) = (0.0, 0.0);
    for (&ours, &theirs) in ours.iter().zip(theirs) {
        let (ours, gap) = (f64::from(ours), f64::from(ours) - f64::from(theirs));
        distance += gap * gap;
        norm += ours * ours;
    }
    [if distance.is_nan() { f64::INFINITY } else { distance.sqrt() }, norm.sqrt()]
}

/// How many of our picks, which ascend, they lack or exceed, and how many we have.
fn compare_picks(ours: &[f32], theirs: &[f32]) -> [f64; 2] {
    let ours = &ours[..ours.partition_point(|&pick| pick >= 0.0)];
    let mut theirs: Vec<f32> = theirs.iter().copied().filter(|&pick| pick >= 0.0).collect();
    theirs.sort_unstable_by(f32::total_cmp);
    theirs.dedup();
    let shared = theirs.iter().filter(|pick| ours.binary_search_by(|own| own.total_cmp(pick)).is_ok()).count();
    [(ours.len().max(theirs.len()) - shared) as f64, ours.len() as f64]
}

export_probe!(StagePatch);
