//! One line of a stage log. What we look for may stand anywhere in it, behind a time or other output.

use std::str::FromStr;

use anyhow::{Context, Result};
use kengine_engine::Stage;

use crate::StageId;
use crate::held::{At, expert_id};
use crate::positions::MAX_POSITION;

#[derive(Debug)]
pub(super) enum Content {
    /// A tensor's digest: its hash, sum, sum of squares and largest magnitude.
    Tensor(StageId, [f64; 4]),
    Route {
        layer: usize,
        row: u32,
        ids: Vec<i16>,
    },
    Scores {
        layer: usize,
        row: u32,
        scores: Vec<f32>,
    },
}

/// The `[KENGINE]` line that kengine writes before a forward pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub at: At,
    pub rows: u32,
    pub prompt_length: usize,
}

/// The `TFstep` line that vllm.cpp writes after the forward passes of a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Marker {
    pub step: i32,
    pub token: u32,
}

fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    text.split_once(start).map(|(_, rest)| rest)
}

fn word<'a>(text: &'a str, key: &str) -> Result<&'a str> {
    let word = after(text, &format!(" {key}=")).and_then(|rest| rest.split_whitespace().next());
    word.with_context(|| format!("it is cut short, or lacks {key}="))
}

fn value<T: FromStr>(text: &str) -> Result<T> {
    text.trim().parse().ok().with_context(|| format!("\"{text}\" is not the number that belongs there"))
}

fn count(text: &str, key: &str) -> Result<u32> {
    Some(value(word(text, key)?)?).filter(|&count| count < MAX_POSITION).with_context(|| format!("{key} is too large"))
}

fn list<T>(text: &str, key: &str, read: fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let list = after(text, &format!(" {key}=[")).and_then(|rest| rest.split_once(']'));
    let (list, _) = list.with_context(|| format!("it is cut short, or lacks {key}=[...]"))?;
    list.split([',', ' ']).filter(|element| !element.is_empty()).map(read).collect()
}

fn stage_id(layer: i16, tag: &str) -> Option<StageId> {
    let stage = match (layer, tag) {
        (-2, "emb") => return Some(StageId::Embed),
        (-1, "dnorm") => return Some(StageId::FinalNorm),
        (_, "dhn") => Stage::AttnIn,
        (_, "attn") => Stage::AttnOut,
        (_, "attn_n") => Stage::AttnPost,
        (_, "dh2") => Stage::MoeIn,
        (_, "moe_shared") => Stage::MoeShared,
        (_, "moe") => Stage::MoeOut,
        (_, "moe_n") => Stage::MoePost,
        _ => return None,
    };
    Some(StageId::In(layer.try_into().ok()?, stage))
}

/// Parses a `[STAGE]` line into its arm and its content. Returns `None` for any other line, or an unknown stage.
pub(super) fn content(line: &str) -> Result<Option<(&str, Content)>> {
    let labels = || {
        let (arm, rest) = after(line, "[STAGE][")?.split_once(']')?;
        let mut words = rest.split_whitespace();
        Some((arm, words.next()?.strip_prefix('L')?.parse::<i16>().ok()?, words.next()?, rest))
    };
    let Some((arm, layer, tag, rest)) = labels() else { return Ok(None) };
    let content = match (tag, usize::try_from(layer), stage_id(layer, tag)) {
        ("route", Ok(layer), _) => {
            Content::Route { layer, row: count(rest, "tok")?, ids: list(rest, "ids", expert_id)? }
        }
        ("route_scores", Ok(layer), _) => {
            Content::Scores { layer, row: count(rest, "tok")?, scores: list(rest, "top8", value)? }
        }
        (.., Some(stage_id)) => {
            let hash = word(rest, "hash")?;
            let hash = u32::from_str_radix(hash, 16).ok().with_context(|| format!("\"{hash}\" is no hash"))?;
            let [sum, sq, max] = ["sum", "sq", "max"].map(|key| value(word(rest, key)?));
            list::<f64>(rest, "first", value)?;
            Content::Tensor(stage_id, [hash.into(), sum?, sq?, max?])
        }
        _ => return Ok(None),
    };
    Ok(Some((arm, content)))
}

pub(super) fn header(line: &str) -> Result<Option<Header>> {
    let Some(rest) = after(line, "[KENGINE]") else { return Ok(None) };
    let [item, position, rows, prompt_length] =
        ["item", "position", "rows", "prompt_length"].map(|key| count(rest, key));
    let (rows, prompt_length) = (rows?, prompt_length? as usize);
    anyhow::ensure!(rows > 0 && prompt_length > 0, "rows or prompt_length is 0");
    Ok(Some(Header { at: At { item: item? as usize, position: position? }, rows, prompt_length }))
}

/// Parses a `TFstep` line. Buffered output can tear such a line, which then counts as absent.
pub(super) fn marker(line: &str) -> Option<Marker> {
    let rest = after(line, "TFstep ")?;
    let step = rest.split_whitespace().next()?.parse().ok()?;
    Some(Marker { step, token: after(rest, " tok ")?.split_once(':')?.0.parse().ok()? })
}
