//! The tests' probe. It reads every hook, rewrites one of them, or commits a chosen fault.

mod faults;

use kengine_probe::ColumnKind::{Boolean, Float32, Float64, Int64, Integers, Text, Uint32, Vector};
use kengine_probe::OptionKind as Kind;
use kengine_probe::{
    Access, Candidates, Cell, Hook, Manifest, OptionSpec, Pass, Probe, Result, Routing, Row, Setup, Table, Tensor,
    Value, export_probe, log, model, open_stream, open_tensors,
};

/// Edits and faults happen in this layer.
const LAYER: u32 = 1;

struct TestProbe {
    act: String,
    stage: String,
    seen: Table,
}

impl TestProbe {
    fn record(&mut self, hook: &str, layer: Option<u32>, expert: Option<u32>, rows: &[Row], values: &[f32]) -> Result {
        for (row, values) in rows.iter().zip(values.chunks(values.len() / rows.len())) {
            self.seen.push(&[
                hook.into(),
                row.item.into(),
                row.position.into(),
                layer.into(),
                expert.into(),
                values.into(),
            ])?;
        }
        Ok(())
    }

    /// The edit is `value * 0.5 + 0.01 * (column % 7)`, which the oracle repeats.
    fn tensor(&mut self, hook: &str, layer: Option<u32>, expert: Option<u32>, tensor: &Tensor) -> Result {
        let mut values = tensor.read(0, tensor.row_count());
        if self.act == "read" {
            return self.record(hook, layer, expert, &tensor.rows(), &values);
        }
        if self.act.strip_prefix("edit-") == Some(hook) && layer.is_none_or(|layer| layer == LAYER) {
            for row in values.chunks_mut(tensor.width() as usize) {
                for (column, value) in row.iter_mut().enumerate() {
                    *value = *value * 0.5 + 0.01 * (column % 7) as f32;
                }
            }
            tensor.write(0, &values);
        }
        Ok(())
    }
}

/// Uses every kind of output, and what the host computes for a probe.
fn write_outputs(logits: &Tensor) -> Result {
    let kinds = [
        ("b", Boolean),
        ("u", Uint32),
        ("i", Int64),
        ("f", Float32),
        ("d", Float64),
        ("t", Text),
        ("v", Vector),
        ("l", Integers),
    ];
    let mut table = Table::open("kinds", &kinds)?;
    let (vector, integers): (&[f32], &[i64]) = (&[0.1, -2.0], &[7, -8]);
    table.push(&[
        true.into(),
        u32::MAX.into(),
        (-5i64).into(),
        0.1f32.into(),
        0.1f64.into(),
        "=a,\"b\"\n".into(),
        vector.into(),
        integers.into(),
    ])?;
    table.push(&[const { Cell::Null }; 8])?;
    table.push(&[
        false.into(),
        0u32.into(),
        0i64.into(),
        f32::NAN.into(),
        f64::NEG_INFINITY.into(),
        "".into(),
        vector[..0].into(),
        integers[..0].into(),
    ])?;

    let stream = open_stream("bytes.bin")?;
    stream.append_text("ab");
    stream.append(&logits.read_bytes(0, 1));
    logits.dump(0, 1, &stream);
    let file = open_tensors("saved")?;
    file.append("own", 2, &[1.0, 2.0]);
    logits.save(0, 1, &file, "logits");
    file.append("own", 2, &[3.0, 4.0]);

    let summary = logits.summarize()[0];
    let mut figures =
        vec![summary.minimum, summary.maximum, summary.mean as f32, summary.norm as f32, summary.non_finite as f32];
    figures.extend(logits.top(0, 3).iter().flat_map(|ranked| [ranked.index as f32, ranked.value]));
    file.append("figures", figures.len() as u32, &figures);
    Ok(())
}

impl Probe for TestProbe {
    fn describe() -> Manifest {
        let manifest = Manifest::new("test", "1", "For kengine's tests")
            .reads(Hook::Pass)
            .option(OptionSpec::new("act", Kind::Text, "What to do").required())
            .option(
                OptionSpec::new("stage", Kind::Text, "The stage to subscribe to")
                    .fallback(Value::Text("moe_in".into())),
            )
            .option(OptionSpec::new("data", Kind::File, "Is logged"));
        let kinds = [
            ("flag", Kind::Boolean),
            ("count", Kind::Integer),
            ("share", Kind::Number),
            ("ids", Kind::Integers),
            ("shares", Kind::Numbers),
        ];
        let manifest = kinds.into_iter().fold(manifest, |manifest, (name, kind)| {
            manifest.option(OptionSpec::new(name, kind, "Is logged").per_pass())
        });
        [Hook::Scores, Hook::Routing, Hook::Contribution, Hook::Stage, Hook::Logits]
            .into_iter()
            .fold(manifest, Manifest::writes)
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let (act, stage): (String, String) = (setup.option("act")?, setup.option("stage")?);
        let access = if act == "read" || act == "write-under-read" { Access::Read } else { Access::Write };
        setup.subscribe_passes()?;
        setup.subscribe_scores(None, access)?;
        setup.subscribe_routing(None, access)?;
        setup.subscribe_contribution(None, None, access)?;
        setup.subscribe_stage(&stage, None, access)?;
        setup.subscribe_logits(access)?;
        if act == "tell" {
            log(&format!("data {:?} {:?}", setup.get_option("data"), setup.read_file("data").map(String::from_utf8)));
            let facts =
                ["family", "layers", "expert-layers", "experts", "top-k", "renormalises", "vocab-size", "unknown"];
            log(&format!("facts {:?}", facts.map(model::fact)));
            faults::tell_surroundings();
        }
        let columns = [
            ("hook", Text),
            ("item", Uint32),
            ("position", Uint32),
            ("layer", Uint32),
            ("expert", Uint32),
            ("values", Vector),
        ];
        Ok(Self { act, stage, seen: Table::open("seen", &columns)? })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        if self.act == "tell" {
            let options = ["flag", "count", "share", "ids", "shares"].map(|name| pass.get_option(name));
            let text = model::token_text(pass.tokens()[0]);
            log(&format!(
                "begin {} {} {} {:?} {options:?} {text:?}",
                pass.index(),
                pass.item_id(),
                pass.kind(),
                pass.labels()
            ));
        }
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        if self.act == "tell" {
            log(&format!("end {} {} {:?}", pass.item(), pass.prompt_length(), pass.tokens()));
        }
        Ok(())
    }

    fn scores(&mut self, layer: u32, logits: &Tensor, candidates: &Candidates) -> Result {
        let rows: Vec<u32> = (0..logits.row_count()).collect();
        if self.act == "force" && layer == LAYER {
            candidates.force(&rows, &[4]);
        }
        if layer == LAYER && logits.rows().iter().any(|row| row.position == faults::POSITION) {
            faults::commit(&self.act, logits, candidates)?;
        }
        self.tensor("scores", Some(layer), None, logits)
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (experts, weights) = (routing.experts(), routing.weights());
        let shifted: Vec<_> = experts.iter().map(|slot| slot.map(|expert| (expert + 1) % model::experts())).collect();
        let halved: Vec<f32> = weights.iter().map(|weight| weight * 0.5).collect();
        match self.act.as_str() {
            "read" => {
                self.record("routing", Some(layer), None, &routing.rows(), &weights)?;
                self.record("routing-logits", Some(layer), None, &routing.rows(), &routing.logits())?;
            }
            _ if layer != LAYER => {}
            "edit-routing" => routing.write(0, &shifted, &halved),
            "select" => routing.select(0, &shifted),
            act => faults::commit_in_routing(act, routing),
        }
        Ok(())
    }

    fn contribution(&mut self, layer: u32, expert: u32, values: &Tensor) -> Result {
        self.tensor("contribution", Some(layer), Some(expert), values)
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        assert_eq!(stage, self.stage);
        self.tensor("stage", layer, None, values)
    }

    fn logits(&mut self, logits: &Tensor) -> Result {
        if self.act == "outputs" {
            write_outputs(logits)?;
        }
        self.tensor("logits", None, None, logits)
    }
}

export_probe!(TestProbe);
