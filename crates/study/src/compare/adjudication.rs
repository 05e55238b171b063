//! Whether the candidate's logits would have chosen the reference's tokens, and by how much they miss.

use anyhow::{Result, ensure};
use kengine_engine::{Distribution, Kernel, argmax, top};
use kengine_recording::log_probs::unclipped;
use kengine_recording::{LOG_PROBS, Series, StageId, Trace};
use kengine_store::plan::Rule;
use serde::Serialize;

use super::omissions::Omissions;
use super::pair::SharedItem;

#[derive(Clone, Debug, Serialize)]
pub struct Flip {
    pub item: usize,
    pub position: u32,
    pub decode_position: usize,
    /// The token id that the reference chose.
    pub expected: u32,
    /// The token id that the candidate chose. This and `above` are `None` if the candidate's logits hold NaN or
    /// positive infinity, or no finite value.
    pub chosen: Option<u32>,
    /// The lead, in the candidate's logits, of its token over the reference's. It is NaN if no token was chosen.
    pub gap: f64,
    /// The number of the candidate's logits that are above that of the expected token.
    pub above: Option<usize>,
    pub hard: bool,
    /// The lead of the reference's best logit over its second.
    pub head_margin: Option<f64>,
}

impl Flip {
    /// Returns the gap to use for gates and maxima, where logits that hold NaN count as infinitely far off.
    pub(crate) fn worst_case_gap(&self) -> f64 {
        infinite_if_nan(self.gap)
    }
}

/// Maps NaN to infinity, because `f64::max` would drop a NaN.
fn infinite_if_nan(gap: f64) -> f64 {
    if gap.is_nan() { f64::INFINITY } else { gap }
}

/// The flip and the KL at one decode position.
pub(crate) struct Judgement {
    pub flip: Option<Flip>,
    pub kl: Option<f64>,
}

/// One item's logits on both sides.
pub(crate) struct Judge<'a> {
    item: &'a SharedItem<'a>,
    rule: &'a Rule,
    pub logits: [Option<Series>; 2],
}

impl<'a> Judge<'a> {
    pub fn new(item: &'a SharedItem<'a>, rule: &'a Rule) -> Result<Self> {
        let name = |trace: &Trace| if trace.has(LOG_PROBS) { LOG_PROBS.into() } else { StageId::Logits.tensor() };
        let [reference, candidate] = item.traces.each_ref().map(|trace| trace.series(&name(trace)));
        Ok(Self { item, rule, logits: [reference?, candidate?] })
    }

    pub fn row(&self, side: usize, position: u32) -> Result<Option<Vec<f32>>> {
        self.logits[side].as_ref().map_or(Ok(None), |logits| logits.at(position))
    }

    /// Judges `tested` as the candidate's logits at a decode position of the shared tokens.
    pub fn judge(&self, position: u32, reference: Option<&[f32]>, tested: &[f32]) -> Result<Judgement> {
        let (item, walk) = (self.item.index, self.item.walks[0]);
        let place = format!("item {item}, position {position}");
        if let Some(reference) = reference {
            let [ours, theirs] = [reference.len(), tested.len()];
            ensure!(
                ours == theirs,
                "different shapes: the reference has {ours} logits at {place}, and the candidate {theirs}"
            );
            ensure!(is_usable(reference), "the reference's logits hold NaN or infinity at {place}");
        }
        // A reference that followed another run's tokens did not choose them, so its own choice is its argmax.
        let walked = walk.tokens.as_ref().map_or(0, |tokens| tokens[position as usize + 1]);
        let expected = match reference {
            Some(logits) if walk.is_followed => argmax(logits) as u32,
            _ => walked,
        };
        ensure!(
            (expected as usize) < tested.len(),
            "different shapes: the candidate has no logit for token {expected} at {place}"
        );

        let chosen = is_usable(tested).then(|| argmax(tested));
        let flip = (chosen != Some(expected as usize)).then(|| {
            let own = tested[expected as usize];
            let gap = chosen.map_or(f64::NAN, |chosen| f64::from(tested[chosen]) - f64::from(own));
            let above = chosen.map(|_| tested.iter().filter(|&&logit| logit > own).count());
            Flip {
                item,
                position,
                decode_position: self.item.decode_position(position).unwrap_or(0) as usize,
                expected,
                chosen: chosen.map(|chosen| chosen as u32),
                gap,
                above,
                hard: above.is_none_or(|above| gap > self.rule.band || above >= self.rule.top),
                head_margin: reference.and_then(|logits| match top(logits, 2)[..] {
                    [(best, _), (second, _)] => Some(f64::from(best) - f64::from(second)),
                    _ => None,
                }),
            }
        });
        let kl = |reference: &[f32]| {
            if self.item.traces.iter().any(|trace| trace.has(LOG_PROBS)) {
                return divergence(self.item.kernel, &unclipped(reference, tested), &unclipped(tested, reference));
            }
            divergence(self.item.kernel, reference, tested)
        };
        Ok(Judgement { flip, kl: reference.map(|reference| kl(reference).unwrap_or(f64::INFINITY)) })
    }
}

/// Whether a token can be chosen from these logits. Minus infinity is allowed, since an engine may mask tokens with it.
fn is_usable(logits: &[f32]) -> bool {
    logits.iter().all(|&logit| logit < f32::INFINITY) && logits.iter().any(|logit| logit.is_finite())
}

/// Returns KL(reference ‖ tested) over the tokens that are not masked on both sides, or `None` if it is infinite or
/// NaN.
fn divergence(kernel: Kernel, reference: &[f32], tested: &[f32]) -> Option<f64> {
    let unmasked = reference.iter().zip(tested).filter(|&(&a, &b)| a.max(b) != f32::NEG_INFINITY || b.is_nan());
    // A token that only the reference masks has no probability there, and the least finite logit gives it none either.
    let (reference, tested): (Vec<f32>, Vec<f32>) = unmasked.map(|(&a, &b)| (a.max(f32::MIN), b)).unzip();
    reference.iter().chain(&tested).all(|logit| logit.is_finite()).then(|| {
        Distribution::new(kernel, &reference, argmax(&reference)).divergence(&Distribution::new(
            kernel,
            &tested,
            argmax(&tested),
        ))
    })
}

/// The counts of flips and the KL over some decode positions. A figure is `None` until something has been measured for
/// it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub compared: usize,
    pub free_divergences: Option<usize>,
    pub flips: Option<usize>,
    pub near_ties: Option<usize>,
    pub hard: Option<usize>,
    pub worst_gap: Option<f64>,
    /// The mean of KL(reference ‖ candidate). It is also `None` if the KL is infinite at any position.
    pub kl: Option<f64>,
    /// The KL at each position that has one.
    #[serde(skip)]
    pub(crate) kls: Vec<f64>,
    /// For each judged position, 1 if it is a flip and otherwise 0.
    #[serde(skip)]
    pub(crate) flipped: Vec<f64>,
    #[serde(skip)]
    kl_sum: f64,
}

impl Tally {
    pub(crate) fn add(&mut self, Judgement { flip, kl }: &Judgement) {
        let count = |holds: fn(&Flip) -> bool| Some(usize::from(flip.as_ref().is_some_and(holds)));
        self.merge(&Self {
            compared: 1,
            flips: count(|_| true),
            near_ties: count(|flip| !flip.hard),
            hard: count(|flip| flip.hard),
            worst_gap: Some(flip.as_ref().map_or(0.0, Flip::worst_case_gap)),
            kls: kl.iter().copied().collect(),
            flipped: vec![f64::from(flip.is_some())],
            kl_sum: kl.unwrap_or(0.0),
            ..Self::default()
        });
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        let sum = |ours: Option<usize>, theirs: Option<usize>| ours.into_iter().chain(theirs).reduce(|a, b| a + b);
        let (kl_sum, mut kls) = (self.kl_sum + other.kl_sum, std::mem::take(&mut self.kls));
        kls.extend(&other.kls);
        let mut flipped = std::mem::take(&mut self.flipped);
        flipped.extend(&other.flipped);
        *self = Self {
            compared: self.compared + other.compared,
            free_divergences: sum(self.free_divergences, other.free_divergences),
            flips: sum(self.flips, other.flips),
            near_ties: sum(self.near_ties, other.near_ties),
            hard: sum(self.hard, other.hard),
            worst_gap: self.worst_gap.into_iter().chain(other.worst_gap).reduce(f64::max),
            kl: Some(kl_sum / kls.len() as f64).filter(|mean| mean.is_finite()),
            kls,
            flipped,
            kl_sum,
        };
    }
}

/// The result of judging all decode positions of one item.
#[derive(Default)]
pub(crate) struct Adjudication {
    pub tally: Tally,
    pub flips: Vec<Flip>,
    /// The number of positions at which the two free runs' tokens were compared.
    pub free_positions: usize,
    /// The number of decode positions that the candidate walked but has no logits for.
    pub unjudged: usize,
    /// Whether the free run parts from the reference before the teacher-forced walk has any flip, as it may with a
    /// faulty KV cache.
    pub is_inconsistent: bool,
    /// The largest distance between one of the goldens' final logits and the candidate's logit for that token.
    pub final_logits_gap: Option<f64>,
}

pub(crate) fn adjudicate(item: &SharedItem, rule: &Rule, omissions: &mut Omissions) -> Result<Adjudication> {
    let (mut outcome, judge) = (Adjudication::default(), Judge::new(item, rule)?);
    let [ours, theirs] = item.walks.map(|walk| walk.generated.as_deref().unwrap_or_default());
    if item.walks.iter().any(|walk| walk.generated.is_none() && !walk.is_followed) {
        omissions.lacking("generated tokens and logits", None, [ours.len(), theirs.len()], "decode position");
        return Ok(outcome);
    }
    let (prompt_length, tokens) = (item.prompt_length.unwrap_or(1), item.tokens().unwrap_or_default());
    let judged = |count: usize| (0..count).filter(|&decode_position| rule.judges(decode_position, prompt_length));

    outcome.free_positions = judged(ours.len().min(theirs.len())).count();
    let divergences = judged(ours.len().min(theirs.len())).filter(|&at| ours[at] != theirs[at]).count();
    outcome.tally.free_divergences = (outcome.free_positions > 0).then_some(divergences);

    let walked = item.walks.map(|walk| judged(walk.tokens.as_ref().map_or(0, Vec::len) - prompt_length).count());
    omissions.lacking("tokens", None, walked.map(|count| count - walked[0].min(walked[1])), "decode position");
    for decode_position in judged(tokens.len() - prompt_length) {
        let position = (prompt_length - 1 + decode_position) as u32;
        let Some(tested) = judge.row(1, position)? else {
            outcome.unjudged += 1;
            continue;
        };
        let reference = judge.row(0, position)?;
        let judgement = judge.judge(position, reference.as_deref(), &tested)?;
        let why = if reference.is_some() { "it is infinite or undefined" } else { "the reference has no logits" };
        omissions.add("KL", None, why, usize::from(!judgement.kl.is_some_and(f64::is_finite)), "decode position");
        if decode_position + 1 == ours.len() {
            let gap = |&(id, logit): &(u32, f64)| {
                tested.get(id as usize).map_or(f64::INFINITY, |&own| infinite_if_nan((f64::from(own) - logit).abs()))
            };
            outcome.final_logits_gap = item.walks[0].final_logits.iter().map(gap).reduce(f64::max);
        }
        outcome.tally.add(&judgement);
        outcome.flips.extend(judgement.flip);
    }
    if rule.judges(0, prompt_length) && outcome.unjudged == 0 && ours.starts_with(&tokens[prompt_length..]) {
        let parting = judged(ours.len().min(theirs.len())).find(|&at| ours[at] != theirs[at]);
        let first_flip = outcome.flips.first().map(|flip| flip.decode_position).filter(|&at| at < theirs.len());
        outcome.is_inconsistent =
            item.walks[1].is_followed && parting.is_some() && first_flip.is_none_or(|flip| Some(flip) > parting);
    }
    let why = "the free run parts where the walk has no flip, so the candidate decodes otherwise than it walks";
    omissions.add("the band gate", None, why, usize::from(outcome.is_inconsistent), "item");
    omissions.add("flips", None, "the candidate has no logits", outcome.unjudged, "decode position");
    Ok(outcome)
}
