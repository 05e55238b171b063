//! Where two runs' stages first differ, and how the difference grows.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kengine_engine::Stage;
use kengine_recording::{Float, Series, StageId, Trace};
use serde::Serialize;

use super::difference::{Difference, Digest};
use super::omissions::Omissions;
use super::pair::SharedItem;

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    pub item: usize,
    /// The token's position, or the first position of a forward pass in a log.
    pub position: u32,
    pub decode_position: Option<i64>,
    pub layer: Option<usize>,
    pub stage: &'static str,
    /// The difference in ULPs, or `None` where only digests are known.
    pub ulps: Option<f64>,
    /// The lower bound on the ULPs that the digests prove.
    pub ulps_at_least: Option<f64>,
    /// Whether only one side has NaN or infinity there.
    pub non_finite: bool,
    #[serde(skip)]
    pub(crate) stage_id: StageId,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Mean(f64, usize);

impl Mean {
    pub fn add(&mut self, value: Option<f64>) {
        *self = value.map_or(*self, |value| Self(self.0 + value, self.1 + 1));
    }

    pub fn get(self) -> Option<f64> {
        (self.1 > 0).then(|| self.0 / self.1 as f64)
    }
}

#[derive(Default)]
pub(crate) struct Growth {
    /// The number of rows compared. A row is a token, or a whole forward pass of a log.
    pub rows: usize,
    pub differing: usize,
    pub ulps: Option<f64>,
    pub error: Mean,
    pub sum_drift: Mean,
}

/// One side's record of one stage.
enum Evidence {
    Whole(Series),
    Digests { hashes: Series, figures: Series },
    Spans(Series),
}

impl Evidence {
    fn find(trace: &Trace, stage_id: StageId) -> Result<Option<Self>> {
        let name = stage_id.tensor();
        if let Some(whole) = trace.series(&name)? {
            return Ok(Some(Self::Whole(whole)));
        }
        let Some(hashes) = trace.series(&format!("{name}.hash"))? else {
            return Ok(trace.spans(stage_id)?.map(Self::Spans));
        };
        let figures =
            trace.series(&format!("{name}.digest"))?.filter(|figures| (hashes.width, figures.width) == (1, 3));
        let figures =
            figures.with_context(|| format!("{} needs a {name}.digest of 3 columns beside it", hashes.name))?;
        Ok(Some(Self::Digests { hashes, figures }))
    }

    fn rows(&self) -> &Series {
        let (Self::Whole(rows) | Self::Digests { hashes: rows, .. } | Self::Spans(rows)) = self;
        rows
    }

    fn row_digest(&self, row: usize) -> Result<Digest> {
        let Self::Digests { hashes, figures } = self else {
            return Ok(Digest::of_row(&self.rows().read(row..row + 1)?));
        };
        let (hash, figures) = (hashes.read_wide(row..row + 1)?[0], figures.read_wide(row..row + 1)?);
        Ok(Digest { hash: hash as i64 as u32, sum: figures[0], sq: figures[1], max: figures[2], resolution: 0.0 })
    }

    /// Returns the length and the digest of the forward pass in this row of a log.
    fn span(spans: &Series, row: usize) -> Result<(u32, Digest)> {
        let span = spans.read_wide(row..row + 1)?;
        Ok((span[0] as u32, Digest::from_log(span[1], span[2], span[3], span[4])))
    }

    /// Returns the digest that a log would have for these positions, if this record is enough to tell.
    fn logged(&self, first: u32, length: u32) -> Result<Option<Digest>> {
        let rows = self.rows().rows_in(first..first + length);
        match self {
            Self::Spans(spans) => {
                let span = spans.row_at(first).map(|row| Self::span(spans, row)).transpose()?;
                Ok(span.filter(|&(own, _)| own == length).map(|(_, digest)| digest))
            }
            Self::Whole(values) if rows.len() == length as usize => {
                let mut digest = Digest::EMPTY_LOG;
                rows.into_iter().try_for_each(|row| values.read(row..row + 1).map(|values| digest.log(&values)))?;
                Ok(Some(digest))
            }
            _ => Ok(None),
        }
    }

    fn position_count(&self) -> Result<usize> {
        let Self::Spans(spans) = self else { return Ok(self.rows().positions.len()) };
        (0..spans.positions.len()).map(|row| Ok(Self::span(spans, row)?.0 as usize)).sum()
    }
}

pub(crate) struct Stages {
    float: Float,
    rounding_ulps: f64,
    pub growth: BTreeMap<StageId, Growth>,
    pub first: Option<Divergence>,
    pub first_beyond_rounding: Option<Divergence>,
}

impl Stages {
    pub fn new(float: Float, rounding_ulps: f64) -> Self {
        Self { float, rounding_ulps, growth: BTreeMap::new(), first: None, first_beyond_rounding: None }
    }

    /// Compares all stages of one item, and calls `compared` with each position that was compared.
    pub fn add(&mut self, item: &SharedItem, omissions: &mut Omissions, compared: &mut dyn FnMut(u32)) -> Result<()> {
        for stage_id in item.traces[0].stage_ids().union(&item.traces[1].stage_ids()).copied() {
            // Log-probabilities are judged beside logits, but are not the same stage.
            if stage_id == StageId::Logits && item.traces.iter().any(|trace| trace.has(kengine_recording::LOG_PROBS)) {
                continue;
            }
            let sides = [Evidence::find(&item.traces[0], stage_id)?, Evidence::find(&item.traces[1], stage_id)?];
            let [ours, theirs] = sides.each_ref().map(|side| side.as_ref().map_or(Ok(0), Evidence::position_count));
            let (counts, mut shared) = ([ours?, theirs?], 0);
            if let [Some(reference), Some(candidate)] = &sides {
                differences(stage_id, [reference, candidate], self.float, &mut |position, length, difference| {
                    shared += length as usize;
                    (position..position + length).for_each(&mut *compared);
                    self.note(item, stage_id, position, difference);
                })?;
            }
            let logs = sides.iter().flatten().filter(|side| matches!(side, Evidence::Spans(_))).count();
            let has_digests = sides.iter().flatten().any(|side| matches!(side, Evidence::Digests { .. }));
            let unmatched = match (logs, has_digests) {
                (1, true) => Some("a log's hashes can only be compared with whole stages"),
                (2, _) if counts[0].min(counts[1]) > shared => Some("the logs' forwards cover different positions"),
                _ => None,
            };
            match unmatched {
                Some(why) => {
                    omissions.add(stage_id.stage(), stage_id.layer(), why, counts[0].max(counts[1]) - shared, "row")
                }
                None => omissions.lacking(
                    stage_id.stage(),
                    stage_id.layer(),
                    counts.map(|count| count.saturating_sub(shared)),
                    "row",
                ),
            }
        }
        for name in item.traces.iter().flat_map(|trace| trace.unknown()) {
            omissions.add(name, None, "the format has no such tensor", 1, "tensor");
        }
        Ok(())
    }

    /// Adds one row's difference to the figures. A stage depends only on earlier stages, whatever the position, so the
    /// first divergence is the one in the earliest stage.
    fn note(&mut self, item: &SharedItem, stage_id: StageId, position: u32, difference: Difference) {
        let Difference { differs, ulps, is_exact, error, sum_drift } = difference;
        let growth = self.growth.entry(stage_id).or_default();
        growth.rows += 1;
        growth.differing += usize::from(differs);
        growth.ulps = growth.ulps.into_iter().chain((is_exact && error.is_some()).then_some(ulps)).reduce(f64::max);
        growth.error.add(error);
        growth.sum_drift.add(sum_drift);

        for (first, holds) in [(&mut self.first, differs), (&mut self.first_beyond_rounding, ulps > self.rounding_ulps)]
        {
            if holds && first.as_ref().is_none_or(|first| stage_id < first.stage_id) {
                *first = Some(Divergence {
                    item: item.index,
                    position,
                    decode_position: item.decode_position(position),
                    layer: stage_id.layer(),
                    stage: stage_id.stage(),
                    ulps: is_exact.then_some(ulps),
                    ulps_at_least: (!is_exact && ulps > 0.0).then_some(ulps),
                    non_finite: ulps.is_infinite(),
                    stage_id,
                });
            }
        }
    }
}

/// Calls `found` with the first position, the length and the difference of each stretch that both sides have.
fn differences(
    stage_id: StageId,
    sides: [&Evidence; 2],
    float: Float,
    found: &mut dyn FnMut(u32, u32, Difference),
) -> Result<()> {
    if let Some(spans) = sides.iter().find(|side| matches!(side, Evidence::Spans(_))).map(|side| side.rows()) {
        for (row, &first) in spans.positions.iter().enumerate() {
            let (length, _) = Evidence::span(spans, row)?;
            if let Some((reference, candidate)) = sides[0].logged(first, length)?.zip(sides[1].logged(first, length)?) {
                found(first, length, Difference::of_digests(reference, candidate, float));
            }
        }
        return Ok(());
    }
    let is_picks = matches!(stage_id, StageId::In(_, Stage::AttnPicks));
    for (ours, &position) in sides[0].rows().positions.iter().enumerate() {
        let Some(theirs) = sides[1].rows().row_at(position) else { continue };
        let difference = if let [Evidence::Whole(reference), Evidence::Whole(candidate)] = sides {
            let (a, b) = (reference.read(ours..ours + 1)?, candidate.read(theirs..theirs + 1)?);
            let [our_name, their_name] = [&reference.name, &candidate.name];
            ensure!(
                is_picks || a.len() == b.len(),
                "different shapes: {our_name} is {} wide, and {their_name} {}",
                a.len(),
                b.len()
            );
            if is_picks { Difference::of_picks(&a, &b) } else { Difference::of_values(&a, &b, float) }
        } else {
            let difference = Difference::of_digests(sides[0].row_digest(ours)?, sides[1].row_digest(theirs)?, float);
            if is_picks { Difference { differs: difference.differs, ..Difference::default() } } else { difference }
        };
        found(position, 1, difference);
    }
    Ok(())
}
