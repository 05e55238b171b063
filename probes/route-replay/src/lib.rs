//! Gives each token the experts that it had in a recording, and notes what that changed.

use kengine_probe::ColumnKind::{Float32, Float64, Uint32};
use kengine_probe::{
    Access, Hook, Manifest, OptionKind, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, Value, export_probe,
    log, model,
};
use recorded::{Playback, stretches, tensor_name};

struct RouteReplay {
    playback: Playback,
    takes_weights: bool,
    /// Whether it is an error that the recording has no weights.
    needs_weights: bool,
    /// Whether a row that repeats an expert is replayed even with this run's own weights.
    allows_repeats: bool,
    rows_with_repeats: u64,
    replays: Table,
}

impl Probe for RouteReplay {
    fn describe() -> Manifest {
        let about = "Gives each token the experts that it had in a recording";
        let from = "A recording, colibri's route trace, or vLLM's routed_experts as .npy";
        let weights =
            "Whose weights the experts get: this run's own, the recorded ones, or those wherever there are any";
        let repeats = "Replay a row that has one expert twice even when its recorded weights are not used";
        Playback::declare(Manifest::new("route-replay", env!("CARGO_PKG_VERSION"), about), from)
            .reads(Hook::Pass)
            .writes(Hook::Routing)
            .option(OptionSpec::new("layers", OptionKind::Integers, "The layers to replay; all if left out"))
            .option(
                OptionSpec::new("weights", OptionKind::Text, weights)
                    .choices(&["own", "recorded", "either"])
                    .fallback(Value::Text("own".into())),
            )
            .option(OptionSpec::new("repeats", OptionKind::Boolean, repeats).fallback(Value::Boolean(false)))
    }

    fn configure(setup: &Setup) -> Result<Self> {
        if model::expert_layers().is_empty() {
            return Err("the model has no experts".into());
        }
        setup.subscribe_routing(setup.option::<Option<Vec<u32>>>("layers")?.as_deref(), Access::Write)?;
        let [item, position, layer, changed, pass] =
            ["item", "position", "layer", "changed", "pass"].map(|name| (name, Uint32));
        let [shortfall, best, worst] = ["shortfall", "best_score", "worst_score"].map(|name| (name, Float32));
        let columns = [item, position, layer, changed, shortfall, best, worst, ("weight_error", Float64), pass];
        let weights: String = setup.option("weights")?;
        Ok(Self {
            playback: Playback::open(setup)?,
            takes_weights: weights != "own",
            needs_weights: weights == "recorded",
            allows_repeats: setup.option("repeats")?,
            rows_with_repeats: 0,
            replays: Table::open("replays", &columns)?,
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

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        let (rows, own, scores) = (routing.rows(), routing.experts(), routing.scores());
        let (top_k, width) = (own.len() / rows.len(), scores.len() / rows.len());
        let [experts_name, weights_name] = ["experts", "weights"].map(|name| tensor_name(Some(layer), name));

        let mut replayed = Vec::new();
        for stretch in stretches(&rows) {
            let mut weights = Playback::read(&rows[stretch.clone()], &weights_name, top_k)?;
            self.playback.play(&rows[stretch.clone()], &experts_name, top_k, |place, ids| {
                let experts = ids.iter().map(|&id| expert(id, width)).collect::<Result<Vec<_>>>()?;
                routing.select((stretch.start + place) as u32, &experts);
                replayed.push((stretch.start + place, experts, weights[place].take()));
                Ok(())
            })?;
        }

        let by_rule = routing.weights();
        for (index, experts, weights) in replayed {
            let (row, slots, scores) =
                (rows[index], index * top_k..(index + 1) * top_k, &scores[index * width..][..width]);
            if self.needs_weights && weights.is_none() {
                return Err(format!("the recording has no {weights_name}"));
            }
            let usable = weights.as_ref().filter(|weights| weights.iter().all(|weight| weight.is_finite()));
            let taken = if self.takes_weights { usable } else { None };
            if let Some(weights) = taken {
                routing.write(index as u32, &experts, weights);
            }
            // No router chooses an expert twice, so only a recording's own weights, as of a swap, give such a row a meaning.
            if let Some(twice) = repeated(&experts) {
                if taken.is_none() && !self.allows_repeats {
                    return Err(format!(
                        "the recording repeats expert {twice} at item {}, position {}: if that is meant, \
                         replay its weights too (weights=recorded), or set repeats=true",
                        row.item, row.position
                    ));
                }
                self.rows_with_repeats += 1;
            }
            let eligible = || scores.iter().copied().filter(|score| score.is_finite());
            let (best, worst) = (eligible().fold(f32::MIN, f32::max), eligible().fold(f32::MAX, f32::min));
            let own = &own[slots.clone()];
            self.replays.push(&[
                row.item.into(),
                row.position.into(),
                layer.into(),
                (own.iter().filter(|id| !experts.contains(id)).count() as u32).into(),
                shortfall(scores, own, &experts, worst).into(),
                best.into(),
                worst.into(),
                weights.map(|weights| relative_error(&by_rule[slots], &weights)).into(),
                row.pass.into(),
            ])?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result {
        if self.rows_with_repeats > 0 {
            log(&format!("{} of the recorded rows repeat an expert, which then ran twice", self.rows_with_repeats));
        }
        self.playback.finish()
    }
}

fn expert(id: f32, experts: usize) -> Result<Option<u32>> {
    match id {
        -1.0 => Ok(None),
        _ if id.fract() == 0.0 && (0.0..experts as f32).contains(&id) => Ok(Some(id as u32)),
        _ => Err(format!("the recording has expert {id}, but the model has experts 0 to {}", experts - 1)),
    }
}

fn repeated(experts: &[Option<u32>]) -> Option<u32> {
    experts.iter().enumerate().find_map(|(slot, expert)| expert.filter(|_| experts[..slot].contains(expert)))
}

/// By how much the best expert that lost its slot outscores the worst that gained one. A slot that
/// went to no other expert counts as the worst score.
fn shortfall(scores: &[f32], own: &[Option<u32>], replayed: &[Option<u32>], worst: f32) -> f32 {
    let only = |these: &[Option<u32>], others: &[Option<u32>]| -> Vec<f32> {
        these.iter().filter(|id| !others.contains(id)).flatten().map(|&id| scores[id as usize]).collect()
    };
    let (lost, gained) = (only(own, replayed), only(replayed, own));
    let floor = if gained.len() < lost.len() { worst } else { f32::INFINITY };
    let gap = lost.into_iter().fold(f32::NEG_INFINITY, f32::max) - gained.into_iter().fold(floor, f32::min);
    gap.max(0.0)
}

fn relative_error(ours: &[f32], theirs: &[f32]) -> f64 {
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
    let distance = squares(&mut ours.iter().zip(theirs).map(|(ours, theirs)| ours - theirs));
    match distance {
        0.0 => 0.0,
        _ if distance.is_nan() => f64::INFINITY,
        _ => (distance / squares(&mut ours.iter().copied())).sqrt(),
    }
}

export_probe!(RouteReplay);
