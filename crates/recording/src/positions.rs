//! Parses `--positions`, which gives the item and position of each forward pass of a log, in the log's order.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use kengine_base::setting::POSITIONS;

use crate::held::At;

/// The most stretches of forward passes that a [`Mapping`] lists.
const SHOWN: usize = 12;
pub(crate) const MAX_POSITION: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Skip {
        forwards: u32,
    },
    /// Consecutive forward passes, each beginning where the one before ended. Without a `last` position, the walk takes
    /// all remaining passes.
    Walk {
        item: usize,
        first: u32,
        last: Option<u32>,
    },
    One {
        item: usize,
        first: u32,
        rows: Option<u32>,
    },
}

#[derive(Clone, Debug)]
pub struct Positions(Vec<Part>);

impl FromStr for Positions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| {
            let number = text.trim().parse().ok().filter(|&number| number < MAX_POSITION);
            number.with_context(|| format!("\"{text}\" is not a number below {MAX_POSITION}"))
        };
        let (mut parts, mut item) = (Vec::new(), 0);
        for mut part in text.split(',').map(str::trim) {
            ensure!(!matches!(parts.last(), Some(Part::Walk { last: None, .. })), "an open range must come last");
            if let Some((own, rest)) = part.split_once(':') {
                (item, part) = (number(own)? as usize, rest);
            }
            parts.push(match (part.strip_prefix("skip"), part.split_once('-'), part.split_once('+')) {
                (Some(""), ..) => Part::Skip { forwards: 1 },
                (Some(count), ..) => Part::Skip { forwards: number(count.strip_prefix('*').unwrap_or(part))? },
                (_, Some((first, "")), _) => Part::Walk { item, first: number(first)?, last: None },
                (_, Some((first, last)), _) => {
                    ensure!(number(first)? <= number(last)?, "the range {part} runs backwards");
                    Part::Walk { item, first: number(first)?, last: Some(number(last)?) }
                }
                (.., Some((first, rows))) => Part::One { item, first: number(first)?, rows: Some(number(rows)?) },
                _ => Part::One { item, first: number(part)?, rows: None },
            });
            ensure!(
                !matches!(parts.last(), Some(Part::Skip { forwards: 0 } | Part::One { rows: Some(0), .. })),
                "{part} stands for nothing"
            );
        }
        Ok(Self(parts))
    }
}

impl Positions {
    /// The default positions, which walk item 0 from position 0.
    pub(crate) fn from_zero() -> Self {
        Self(vec![Part::Walk { item: 0, first: 0, last: None }])
    }

    pub(crate) fn placer(&self) -> Placer {
        Placer { left: self.0.iter().rev().copied().collect() }
    }
}

pub(crate) struct Placer {
    /// The parts that remain, in reverse order so that the next one can be popped.
    left: Vec<Part>,
}

impl Placer {
    /// Returns the next forward pass's first position and its number of rows, or `None` if the pass is skipped. `rows`
    /// is the number of rows that the file shows, if any.
    pub fn place(&mut self, rows: Option<u32>) -> Result<Option<(At, u32)>> {
        let part = self
            .left
            .pop()
            .with_context(|| format!("it has more forwards than {POSITIONS} places: end that with a range like 7-"))?;
        match part {
            Part::Skip { forwards } => {
                self.left.extend((forwards > 1).then_some(Part::Skip { forwards: forwards - 1 }));
                Ok(None)
            }
            Part::One { item, first, rows: stated } => {
                if let Some((stated, rows)) = stated.zip(rows).filter(|(stated, rows)| stated != rows) {
                    bail!("{POSITIONS} gives the forward at {first} {stated} rows, but it has {rows}");
                }
                Ok(Some((At { item, position: first }, stated.or(rows).unwrap_or(1))))
            }
            Part::Walk { item, first, last } => {
                let rows = rows.unwrap_or(1);
                let next = first.saturating_add(rows);
                let end = last.map_or(MAX_POSITION, |last| last + 1);
                ensure!(
                    next <= end,
                    "the forward at {first} has {rows} rows, which goes past its range in {POSITIONS}"
                );
                self.left.extend((next < end).then_some(Part::Walk { item, first: next, last }));
                Ok(Some((At { item, position: first }, rows)))
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        let is_open = |part: &Part| matches!(part, Part::Walk { last: None, .. });
        ensure!(self.left.iter().all(is_open), "it has fewer forwards than {POSITIONS} places");
        Ok(())
    }
}

/// A run of forward passes: the indices of the first and the last, and, unless they were skipped, their first position
/// and total rows.
type Stretch = (usize, usize, Option<(At, u32)>);

/// Records where the forward passes were placed, for the report.
#[derive(Default)]
pub(crate) struct Mapping {
    stretches: Vec<Stretch>,
    forwards: usize,
}

impl Mapping {
    pub fn add(&mut self, placed: Option<(At, u32)>) {
        let (forward, has_room) = (self.forwards, self.stretches.len() < SHOWN);
        self.forwards += 1;
        match (self.stretches.last_mut().filter(|(_, last, _)| last + 1 == forward), placed) {
            (Some((_, last, None)), None) => *last = forward,
            (Some((_, last, Some((start, rows)))), Some((at, more)))
                if (start.item, start.position + *rows) == (at.item, at.position) =>
            {
                (*last, *rows) = (forward, *rows + more);
            }
            _ if has_room => self.stretches.push((forward, forward, placed)),
            _ => {}
        }
    }

    pub fn describe(&self) -> Vec<String> {
        let range = |noun: &str, first: usize, last: usize| {
            if first == last { format!("{noun} {first}") } else { format!("{noun}s {first}-{last}") }
        };
        let line = |&(first, last, placed): &Stretch| {
            let place = placed.map_or("skipped".into(), |(At { item, position }, rows)| {
                format!("item {item}, {}", range("position", position as usize, (position + rows - 1) as usize))
            });
            format!("{}: {place}", range("forward", first, last))
        };
        let mut lines: Vec<String> = self.stretches.iter().map(line).collect();
        let shown = self.stretches.last().map_or(0, |(_, last, _)| last + 1);
        lines.extend((shown < self.forwards).then(|| format!("and {} more forwards", self.forwards - shown)));
        lines
    }
}
