//! vllm.cpp's stage log: the digests and routes of each forward pass, for one arm or two.

mod line;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{CANDIDATE_ARM, POSITIONS, REFERENCE_ARM};
use kengine_engine::Stage;
use kengine_store::Lines;

use super::held::{At, Held, check_size};
use super::positions::{Mapping, Placer, Positions};
use super::{Basis, Hints, Rounding, Run, Source, StageId, Walk};
use line::{Content, Header, Marker};

const MAX_ARMS: usize = 2;
const CPU_ARM: &str = "CPU";

/// The approximate memory that a line takes while its forward pass is incomplete.
const LINE_BYTES: usize = 160;

#[derive(Default)]
struct Forward {
    header: Option<Header>,
    tensors: BTreeMap<StageId, [f64; 4]>,
    /// The chosen expert ids, by layer and row.
    routes: BTreeMap<(usize, u32), Vec<i16>>,
    scores: BTreeMap<(usize, u32), Vec<f32>>,
    /// The start of the layer that the forward pass has reached.
    reached: Option<StageId>,
}

fn layer_start(content: &Content) -> StageId {
    match *content {
        Content::Tensor(StageId::In(layer, _), _) | Content::Route { layer, .. } | Content::Scores { layer, .. } => {
            StageId::In(layer, Stage::Embed)
        }
        Content::Tensor(stage_id, _) => stage_id,
    }
}

impl Forward {
    /// Whether `content` must belong to the next forward pass. This is inferred from a repeat or a step back, because a
    /// filtered log may lack the line that begins a pass.
    fn is_over_before(&self, content: &Content) -> bool {
        self.reached > Some(layer_start(content))
            || match content {
                Content::Tensor(stage_id, _) => self.tensors.contains_key(stage_id),
                Content::Route { layer, row, .. } => self.routes.contains_key(&(*layer, *row)),
                // A pass prints its scores twice, so only different scores show a new pass.
                Content::Scores { layer, row, scores } => self.scores.get(&(*layer, *row)).is_some_and(|first| {
                    !first.iter().map(|score| score.to_bits()).eq(scores.iter().map(|score| score.to_bits()))
                }),
            }
    }

    fn add(&mut self, content: Content) -> Result<()> {
        self.reached = Some(layer_start(&content));
        match content {
            Content::Tensor(stage_id, digest) => drop(self.tensors.insert(stage_id, digest)),
            Content::Route { layer, row, ids } => drop(self.routes.insert((layer, row), ids)),
            Content::Scores { layer, row, scores } => drop(self.scores.insert((layer, row), scores)),
        }
        check_size((self.routes.len() + self.scores.len()) * LINE_BYTES)
    }
}

struct Arm {
    forward: Forward,
    forwards: usize,
    /// The number of forward passes that had a `[KENGINE]` header.
    headed: usize,
    has_wide_forward: bool,
    placer: Placer,
    mapping: Mapping,
    held: Held,
    walks: BTreeMap<usize, Walk>,
    /// The arm's first error. It is reported only if this arm is the one chosen, which is known at the end.
    fault: Option<anyhow::Error>,
}

impl Arm {
    fn new(positions: Option<&Positions>) -> Self {
        Self {
            forward: Forward::default(),
            forwards: 0,
            headed: 0,
            has_wide_forward: false,
            placer: positions.unwrap_or(&Positions::from_zero()).placer(),
            mapping: Mapping::default(),
            held: Held::default(),
            walks: BTreeMap::new(),
            fault: None,
        }
    }

    fn add(&mut self, header: Option<Header>, content: Content) -> Result<()> {
        if header.is_some() || self.forward.is_over_before(&content) {
            self.end_forward();
            self.forward.header = header;
        }
        self.forward.add(content)
    }

    fn end_forward(&mut self) {
        let forward = std::mem::take(&mut self.forward);
        if forward.reached.is_some() && self.fault.is_none() {
            self.fault = self.keep(forward).with_context(|| format!("forward {}", self.forwards)).err();
            self.forwards += 1;
        }
    }

    fn keep(&mut self, Forward { header, tensors, routes, scores, .. }: Forward) -> Result<()> {
        let rows = routes.keys().chain(scores.keys()).map(|&(_, row)| row + 1).max();
        self.has_wide_forward |= rows > Some(1);
        let placed = match header {
            None => self.placer.place(rows)?,
            Some(Header { at, rows: stated, prompt_length }) => {
                ensure!(rows <= Some(stated), "it has more rows than its header says");
                self.headed += 1;
                self.walks.entry(at.item).or_default().prompt_length = Some(prompt_length);
                Some((at, stated))
            }
        };
        self.mapping.add(placed);
        let Some((first, rows)) = placed else { return Ok(()) };
        let at = |row: u32| At { position: first.position + row, ..first };
        for (stage_id, [hash, sum, sq, max]) in tensors {
            self.held.push_span(first, stage_id, [rows.into(), hash, sum, sq, max])?;
        }
        routes.into_iter().try_for_each(|((layer, row), ids)| self.held.push_experts(at(row), layer, &ids))?;
        scores.into_iter().try_for_each(|((layer, row), scores)| self.held.push_scores(at(row), layer, &scores))
    }

    /// Recovers the tokens from the `TFstep` lines. In the side-by-side walk, forward pass `i` is at position `i`, and
    /// its marker's step is `i` minus the prompt's length.
    fn walk_from(&self, markers: &[Marker]) -> Result<Walk> {
        let ask = format!("give {POSITIONS}, such as 0- if its forwards walk one item from the start");
        let Some((first, last)) = markers.first().zip(markers.last()) else {
            bail!("it does not say which position each forward was: {ask}");
        };
        let steps = i64::from(last.step) - i64::from(first.step) + 1;
        let fits = first.step < 0 && steps == self.forwards as i64 && !self.has_wide_forward;
        ensure!(
            fits && markers.is_sorted_by(|a, b| a.step < b.step),
            "its TFstep lines, from {} to {}, are not those of one whole walk of {} forwards: {ask}",
            first.step,
            last.step,
            self.forwards
        );
        let unbroken = markers.iter().zip(first.step..).take_while(|(marker, step)| marker.step == *step);
        let tokens = unbroken.map(|(marker, _)| marker.token).collect();
        Ok(Walk { prompt_length: Some(first.step.unsigned_abs() as usize), tokens: Some(tokens), ..Walk::default() })
    }
}

pub(super) fn read(mut lines: Lines, hints: Hints) -> Result<Run> {
    let (mut arms, mut seen) = (BTreeMap::<String, Arm>::new(), BTreeSet::<String>::new());
    let (mut header, mut markers) = (None, Vec::new());
    let mut add = |line: &str| {
        markers.extend(line::marker(line));
        check_size(size_of_val(&markers[..]))?;
        header = line::header(line)?.or(header);
        let Some((name, content)) = line::content(line)? else { return Ok(()) };
        if !seen.contains(name) {
            seen.insert(name.to_owned());
            ensure!(seen.len() <= MAX_ARMS, "a log has at most {MAX_ARMS} arms");
        }
        // Only one arm is kept, so that a log of two takes no more memory.
        if choose(&seen, hints) != Some(name) {
            return Ok(());
        }
        arms.retain(|kept, _| kept == name);
        arms.entry(name.to_owned()).or_insert_with(|| Arm::new(hints.positions)).add(header.take(), content)
    };
    let mut step = |lines: &mut Lines| lines.next_lossy()?.map(|line| add(&line)).transpose();
    while step(&mut lines).with_context(|| format!("line {}", lines.number()))?.is_some() {}

    ensure!(!seen.is_empty(), "it is no recording, goldens file, route trace or .npy array, and has no [STAGE] lines");
    let names = seen.iter().cloned().collect::<Vec<_>>().join(" and ");
    let chosen = choose(&seen, hints).and_then(|name| arms.remove_entry(name));
    let (name, mut arm) =
        chosen.with_context(|| format!("its arms are {names}: name one with {REFERENCE_ARM} or {CANDIDATE_ARM}"))?;
    arm.end_forward();
    arm.fault.take().map_or(Ok(()), Err).with_context(|| format!("arm {name}"))?;

    let mut run = Run { rounding: Some(Rounding::BF16), ..Run::new(Source::StageLog) };
    let basis = if arm.headed > 0 {
        ensure!(arm.headed == arm.forwards, "only some of its forwards have a [KENGINE] line");
        "its [KENGINE] lines"
    } else if hints.positions.is_some() {
        run.basis = Basis::User;
        &POSITIONS.to_string()
    } else {
        run.basis = Basis::Tokens;
        arm.walks.insert(0, arm.walk_from(&markers)?);
        "its TFstep lines, of which TFstep N is decode position N + 1"
    };
    if run.basis == Basis::User {
        arm.placer.finish()?;
    }
    run.mapping.push(format!("arm {name}, placed by {basis}"));
    run.mapping.extend(arm.mapping.describe());
    (run.walks, run.arm) = (arm.walks, Some(name));
    arm.held.finish(&mut run)?;
    Ok(run)
}

fn choose<'a>(seen: &'a BTreeSet<String>, hints: Hints) -> Option<&'a str> {
    let mut names = seen.iter().map(String::as_str);
    match hints.arm {
        Some(wanted) => names.find(|name| name.eq_ignore_ascii_case(wanted)),
        None if seen.len() == 1 => names.next(),
        None if seen.contains(CPU_ARM) => names.find(|&name| (name == CPU_ARM) == hints.is_reference),
        None => None,
    }
}
