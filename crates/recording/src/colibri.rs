//! colibri's route trace: `call row layer id:weight ...`, with no items or positions.

use anyhow::{Context, Result, ensure};
use kengine_store::Lines;

use crate::held::{At, Held, check_size, expert_id};
use crate::positions::{MAX_POSITION, Mapping, Placer};
use crate::{Basis, Hints, Run, Source};

struct Line {
    call: u64,
    row: u32,
    layer: u16,
    ids: Vec<i16>,
    weights: Vec<f32>,
}

fn parse(line: &str) -> Result<Line> {
    let mut fields = line.split_whitespace();
    let mut start = || Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?));
    let (call, row, layer) = start().context("expected a call, a row and a layer")?;
    let slot = |field: &str| {
        let (id, weight) = field.split_once(':').with_context(|| format!("\"{field}\" is not EXPERT:WEIGHT"))?;
        Ok((expert_id(id)?, weight.parse::<f32>().with_context(|| format!("\"{weight}\" is no weight"))?))
    };
    let (ids, weights) = fields.map(slot).collect::<Result<_>>()?;
    Ok(Line { call, row, layer, ids, weights })
}

/// Whether `line` looks like a line of a route trace.
pub(crate) fn is_line(line: &str) -> bool {
    let fields: Vec<&str> = line.split_whitespace().take(4).collect();
    fields.len() >= 3
        && fields[..3].iter().all(|field| field.parse::<u64>().is_ok())
        && fields.get(3).is_none_or(|slot| slot.contains(':'))
}

#[derive(Default)]
struct Reader {
    placer: Option<Placer>,
    mapping: Mapping,
    held: Held,
    /// The lines of a forward pass's first call, which are held back until its rows have been counted.
    first_call: Vec<Line>,
    /// The current forward pass's first position (`None` if it is skipped) and its number of rows.
    forward: Option<(Option<At>, u32)>,
    /// The position just after the last forward pass.
    end: Option<At>,
    /// The call, row and layer of the last line.
    last: Option<(u64, u32, u16)>,
}

impl Reader {
    fn add(&mut self, line: Line) -> Result<()> {
        match self.last {
            Some((call, row, layer)) if (call, layer) == (line.call, line.layer) && line.row > 0 => {
                ensure!(line.row == row + 1, "row {} follows row {row}", line.row);
            }
            last => {
                ensure!(line.row == 0, "a call begins with row {}", line.row);
                self.end_call()?;
                if last.is_some_and(|(.., layer)| line.layer <= layer) {
                    self.forward = None;
                }
            }
        }
        self.last = Some((line.call, line.row, line.layer));
        if self.forward.is_some() {
            return self.keep(&line);
        }
        check_size(self.first_call.len() * (size_of::<Line>() + 6 * line.ids.len()))?;
        self.first_call.push(line);
        Ok(())
    }

    fn end_call(&mut self) -> Result<()> {
        let Some((_, last_row, layer)) = self.last else { return Ok(()) };
        let rows = last_row + 1;
        if let Some((_, expected)) = self.forward {
            ensure!(rows == expected, "layer {layer} has {rows} rows, but its forward began with {expected}");
            return Ok(());
        }
        let at = match (&mut self.placer, self.end) {
            (Some(placer), _) => placer.place(Some(rows))?.map(|(at, _)| at),
            (None, Some(end)) if rows == 1 => Some(end),
            (None, end) => Some(At { item: end.map_or(0, |end| end.item + 1), position: 0 }),
        };
        self.end = at.map(|at| At { position: at.position + rows, ..at });
        ensure!(self.end.is_none_or(|end| end.position <= MAX_POSITION), "an item has over {MAX_POSITION} positions");
        self.mapping.add(at.map(|at| (at, rows)));
        self.forward = Some((at, rows));
        std::mem::take(&mut self.first_call).iter().try_for_each(|line| self.keep(line))
    }

    fn keep(&mut self, line: &Line) -> Result<()> {
        let Some((Some(first), _)) = self.forward else { return Ok(()) };
        let at = At { position: first.position + line.row, ..first };
        self.held.push_experts(at, line.layer.into(), &line.ids)?;
        self.held.push_weights(at, line.layer.into(), &line.weights)
    }
}

pub(crate) fn read(mut lines: Lines, hints: Hints) -> Result<Run> {
    let mut reader = Reader { placer: hints.positions.map(|positions| positions.placer()), ..Reader::default() };
    let mut step = |lines: &mut Lines| lines.next_filled()?.map(|line| reader.add(parse(&line)?)).transpose();
    while step(&mut lines).with_context(|| format!("line {}", lines.number()))?.is_some() {}
    reader.end_call().context("at its end")?;

    let mut run = Run { basis: Basis::User, ..Run::new(Source::RouteTrace) };
    if let Some(placer) = reader.placer {
        placer.finish()?;
    } else {
        run.basis = Basis::Custom;
        run.mapping.push("a forward of several rows begins an item, and one of a single row continues it".into());
    }
    run.mapping.extend(reader.mapping.describe());
    reader.held.finish(&mut run)?;
    Ok(run)
}
