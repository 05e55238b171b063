//! Pushes the model: biases or forces chosen experts, or adds a vector at a stage.

mod vector;

use std::collections::BTreeMap;

use kengine_probe::{
    Access, Candidates, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Setup, Tensor, Value,
    export_probe, model,
};

const STAGE: &str = "resid_out";

/// What one pass gets.
struct Push {
    /// Layer, expert and amount.
    biases: Vec<(u32, u32, f32)>,
    forced: Vec<(u32, u32, f32)>,
    scale: f32,
}

impl Push {
    fn new(biases: Vec<String>, forced: Vec<String>, scale: f64) -> Result<Self> {
        let parse = |cells: Vec<String>, form| cells.iter().map(|text| cell(text, form)).collect::<Result<_>>();
        Ok(Self {
            biases: parse(biases, "layer:expert:amount")?,
            forced: parse(forced, "layer:expert")?,
            scale: scale as f32,
        })
    }
}

fn cell(text: &str, form: &str) -> Result<(u32, u32, f32)> {
    let parts: Vec<&str> = text.split(':').map(str::trim).collect();
    let parse = || {
        let amount =
            parts.get(2).map_or(Some(0.0), |amount| amount.parse().ok().filter(|amount: &f32| amount.is_finite()));
        Some((parts[0].parse().ok()?, parts.get(1)?.parse().ok()?, amount?))
            .filter(|_| parts.len() == form.split(':').count())
    };
    match parse().ok_or(format!("\"{text}\" is not {form}"))? {
        (layer, ..) if !model::expert_layers().contains(&layer) => Err(format!("layer {layer} has no experts")),
        (_, expert, _) if expert >= model::experts() => {
            Err(format!("expert {expert} does not exist: a layer has experts 0 to {}", model::experts() - 1))
        }
        cell => Ok(cell),
    }
}

struct Steer {
    vector: Vec<f32>,
    /// By open pass.
    pushes: BTreeMap<u32, Push>,
}

impl Probe for Steer {
    fn describe() -> Manifest {
        let cells =
            |name, help| OptionSpec::new(name, OptionKind::Texts, help).fallback(Value::Texts(Vec::new())).per_pass();
        let scale = OptionSpec::new("scale", OptionKind::Number, "Multiplies the vector and the biases");
        Manifest::new(
            "steer",
            env!("CARGO_PKG_VERSION"),
            "Biases or forces chosen experts, or adds a vector at a stage",
        )
        .reads(Hook::Pass)
        .writes(Hook::Scores)
        .writes(Hook::Stage)
        .option(cells("bias", "layer:expert:amount, added to the router's raw logit, such as 3:7:2.5,5:1:-4"))
        .option(cells("force", "layer:expert, which every token then gets, such as 3:7"))
        .option(OptionSpec::new("vector", OptionKind::File, "The vector to add: a .npy array, or numbers in text"))
        .option(OptionSpec::new("stage", OptionKind::Text, "Where to add it").fallback(Value::Text(STAGE.into())))
        .option(OptionSpec::new("layers", OptionKind::Integers, "The layers in which to add it"))
        .option(scale.fallback(Value::Number(1.0)).per_pass())
        .row_local()
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let push = Push::new(setup.option("bias")?, setup.option("force")?, setup.option("scale")?)?;
        let routed: Vec<u32> = push.biases.iter().chain(&push.forced).map(|&(layer, ..)| layer).collect();
        let varies = setup.varies("bias") || setup.varies("force");
        setup.subscribe_passes()?;
        setup.subscribe_scores((!varies).then_some(&routed), Access::Write)?;

        let (stage, layers): (String, Option<Vec<u32>>) = (setup.option("stage")?, setup.option("layers")?);
        let Some(file) = setup.read_file("vector") else {
            if layers.is_some() || stage != STAGE {
                return Err("stage and layers say where to add a vector, but there is none".into());
            }
            if routed.is_empty() && !varies {
                return Err("there is nothing to do: set bias, force or vector".into());
            }
            return Ok(Self { vector: Vec::new(), pushes: BTreeMap::new() });
        };
        match (["embed", "final_norm"].contains(&stage.as_str()), layers.as_deref()) {
            (true, Some(_)) => return Err(format!("{stage} lies outside the layers: leave layers out")),
            (false, None | Some([])) => return Err("set layers to say where the vector is added".into()),
            _ => {}
        }
        setup.subscribe_stage(&stage, layers.as_deref(), Access::Write)?;
        let vector = vector::parse(&file).map_err(|error| format!("the vector: {error}"))?;
        let width = if stage == "router" { model::experts() } else { model::hidden_size() };
        if vector.len() != width as usize || stage == "attn_picks" {
            return Err(format!("the vector has {} values, which does not fit {stage} ({width})", vector.len()));
        }
        Ok(Self { vector, pushes: BTreeMap::new() })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        self.pushes
            .insert(pass.index(), Push::new(pass.option("bias")?, pass.option("force")?, pass.option("scale")?)?);
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.pushes.remove(&pass.index());
        Ok(())
    }

    fn scores(&mut self, layer: u32, logits: &Tensor, candidates: &Candidates) -> Result {
        for (index, row) in (0..).zip(logits.rows()) {
            let Some(push) = self.pushes.get(&row.pass) else { continue };
            let mut values = logits.read(index, 1);
            for &(_, expert, amount) in push.biases.iter().filter(|cell| cell.0 == layer) {
                values[expert as usize] += push.scale * amount;
            }
            logits.write(index, &values);
            candidates.force(
                &[index],
                &push.forced.iter().filter(|cell| cell.0 == layer).map(|cell| cell.1).collect::<Vec<_>>(),
            );
        }
        Ok(())
    }

    fn stage(&mut self, _: &str, _: Option<u32>, values: &Tensor) -> Result {
        for (index, row) in (0..).zip(values.rows()) {
            let Some(push) = self.pushes.get(&row.pass) else { continue };
            let sums =
                values.read(index, 1).into_iter().zip(&self.vector).map(|(value, added)| value + push.scale * added);
            values.write(index, &sums.collect::<Vec<_>>());
        }
        Ok(())
    }
}

export_probe!(Steer);
