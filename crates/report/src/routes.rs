//! The tables of `route-dump`, packed for the page: the load of all tokens, and the routes of the first ones.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_store::names::{ITEMS, PASSES};
use kengine_store::{Format, StoredRun, StoredTable, label_text};
use serde::Serialize;
use serde_json::Value as Json;

use crate::packed::{Compressed, Compressor};

pub(crate) const PROBE: &str = "route-dump";

/// The number of tokens whose routes are shown by default. A slot takes about three bytes of the page.
const MAX_TOKENS: usize = 100_000;
const MAX_SLOTS: usize = 5_000_000;

/// The limit on slots when the user asks for more tokens. A browser cannot load much more.
const MAX_SLOTS_ASKED_FOR: usize = 100_000_000;
const NULL: u16 = u16::MAX;

#[derive(Serialize)]
pub(crate) struct Routes {
    probe: String,
    pub layers: Vec<u32>,
    pub experts: usize,
    top_k: usize,
    pub tokens: usize,
    /// How often each expert was chosen, by layer and expert.
    pub load: Vec<Vec<u64>>,
    passes: Vec<ShownPass>,
    /// This field and the next two are u16 values, indexed by token, layer, and rank or kind of margin.
    chosen: Compressed,
    weights: Compressed,
    margins: Compressed,
}

#[derive(Default, Serialize)]
struct ShownPass {
    pass: u32,
    item: u64,
    id: Json,
    choice: Json,
    prompt_length: Json,
    /// The token ids. An id is unknown if the token lost all its experts, and so has no route.
    tokens: Vec<Option<u32>>,
    /// The index of the pass's first token among all the tokens that are shown.
    #[serde(skip)]
    start: usize,
}

pub(crate) fn gather(run: &StoredRun, probe: &str, most: Option<usize>) -> Result<Routes> {
    let (folder, format, model) = (&run.folder, run.format(), run.record.model.clone().unwrap_or_default());
    let size = |size: Option<usize>| size.filter(|&size| size < NULL.into()).context("the record's model is damaged");
    let (experts, top_k) = (size(model.experts)?, size(model.top_k)?);
    let [routes, margins] = ["routes", "margins"].map(|name| StoredTable::named(&folder.join(probe), name, format));

    let (mut lengths, mut layers) = (BTreeMap::<u32, usize>::new(), BTreeSet::new());
    margins.scan(["pass", "position", "layer"], |[pass, position, layer]| {
        let length = lengths.entry(pass as u32).or_default();
        *length = (position as u32 as usize + 1).max(*length);
        layers.insert(layer as u32);
        Ok(())
    })?;
    let (layers, tokens): (Vec<u32>, usize) = (layers.into_iter().collect(), lengths.values().sum());
    let is_possible = layers.is_empty() || (top_k > 0 && layers.len() * experts <= MAX_SLOTS);
    ensure!(is_possible, "{} does not fit the record's model", margins.path.display());
    let slots = (layers.len() * top_k).max(1);
    let shown = most.unwrap_or(MAX_TOKENS.min(MAX_SLOTS / slots)).min(tokens);
    ensure!(
        shown * slots <= MAX_SLOTS_ASKED_FOR,
        "a page can hold the routes of at most {} tokens",
        MAX_SLOTS_ASKED_FOR / slots
    );
    let mut passes = first_passes(folder, format, &lengths, shown)?;

    let layer_index = |layer: f64| layers.binary_search(&(layer as u32)).ok().context("a layer has no margins");
    let mut load = vec![vec![0; experts]; layers.len()];
    let (mut chosen, mut weights) = (vec![NULL; shown * slots], vec![NULL; shown * slots]);
    let columns = ["pass", "position", "token", "layer", "rank", "expert", "weight"];
    routes.scan(columns, |[pass, position, token, layer, rank, expert, weight]| {
        let (layer, rank, expert) = (layer_index(layer)?, rank as usize, expert as usize);
        ensure!(expert < experts && rank < top_k, "a route is outside the model");
        load[layer][expert] += 1;
        if let Some((place, known)) = find(&mut passes, pass, position) {
            let slot = place * slots + layer * top_k + rank;
            (*known, chosen[slot], weights[slot]) = (Some(token as u32), expert as u16, three_digits(weight));
        }
        Ok(())
    })?;
    let mut leads = vec![[NULL; 2]; shown * layers.len()];
    margins.scan(["pass", "position", "layer", "top_margin", "cut_margin"], |[pass, position, layer, top, cut]| {
        if let Some((place, _)) = find(&mut passes, pass, position) {
            leads[place * layers.len() + layer_index(layer)?] = [top, cut].map(three_digits);
        }
        Ok(())
    })?;
    let (chosen, weights, margins) = (packed(&chosen)?, packed(&weights)?, packed(leads.as_flattened())?);
    Ok(Routes { probe: probe.into(), layers, experts, top_k, tokens, load, passes, chosen, weights, margins })
}

/// Returns the passes that hold the first `shown` tokens.
fn first_passes(folder: &Path, format: Format, lengths: &BTreeMap<u32, usize>, shown: usize) -> Result<Vec<ShownPass>> {
    let (mut passes, mut start) = (Vec::new(), 0);
    for (&pass, &length) in lengths {
        if start < shown {
            passes.push(ShownPass {
                pass,
                start,
                tokens: vec![None; length.min(shown - start)],
                ..ShownPass::default()
            });
        }
        start += length;
    }
    for row in StoredTable::named(folder, PASSES, format).rows()? {
        let row = Json::Object(row?);
        if let Ok(index) = passes.binary_search_by_key(&row["pass"].as_u64(), |shown| Some(shown.pass.into())) {
            let pass = &mut passes[index];
            (pass.item, pass.choice) = (row["item"].as_u64().context("a pass has no item")?, row["choice"].clone());
            pass.prompt_length = row["prompt_length"].clone();
        }
    }
    let items = passes.iter().map(|pass| (pass.item as usize).saturating_add(1)).max().unwrap_or(0);
    let ids = StoredTable::named(folder, ITEMS, format).rows()?.take(items).map(|row| Ok(row?.remove("id")));
    let ids: Vec<Option<Json>> = ids.collect::<Result<_>>()?;
    for pass in &mut passes {
        pass.id = ids.get(pass.item as usize).and_then(Option::as_ref).map(label_text).into();
    }
    Ok(passes)
}

/// Returns a token's index among those shown and the slot for its token id, or `None` if it is not shown.
fn find(passes: &mut [ShownPass], pass: f64, position: f64) -> Option<(usize, &mut Option<u32>)> {
    let pass = &mut passes[passes.binary_search_by_key(&(pass as u32), |shown| shown.pass).ok()?];
    let (start, token) = (pass.start, pass.tokens.get_mut(position as usize)?);
    Some((start + position as usize, token))
}

/// Encodes a value as a 16-bit decimal float, so that the digits on the page are rounded only once. The top bit is the
/// sign, and 0 is zero. Otherwise, with `c` the low 15 bits minus one, the value is `(100 + c % 900) * 10^(c / 900 -
/// 26)`.
fn three_digits(value: f64) -> u16 {
    static POWERS: std::sync::LazyLock<[f64; 37]> = std::sync::LazyLock::new(|| {
        std::array::from_fn(|decade| format!("1e{}", decade as i32 - 24).parse().unwrap_or(0.0))
    });
    let (size, powers) = (value.abs(), &*POWERS);
    if !(powers[0]..powers[36] * 0.999).contains(&size) {
        return if size == 0.0 { 0 } else { NULL };
    }
    let decade = powers.partition_point(|&power| power <= size) - 1;
    // Digits that round up to 1000 are the next decade's 100.
    let digits = (size / powers[decade] * 100.0).round() as usize;
    (decade * 900 + digits - 100 + 1) as u16 | u16::from(value < 0.0) << 15
}

fn packed(values: &[u16]) -> Result<Compressed> {
    let mut compressor = Compressor::new();
    values.iter().try_for_each(|value| compressor.push(&value.to_le_bytes()))?;
    compressor.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_has_the_digits_that_printing_gives() {
        for step in 0..20_000 {
            let value = f64::from((1.0037f64.powi(step) * 1.1e-24) as f32) * if step % 2 == 0 { 1.0 } else { -1.0 };
            let code = three_digits(value);
            let (sign, rest) = (if code >> 15 == 1 { "-" } else { "" }, i32::from(code & 0x7fff) - 1);
            let decoded: f64 = format!("{sign}{}e{}", 100 + rest % 900, rest / 900 - 26).parse().unwrap();
            assert_eq!(decoded, format!("{value:.2e}").parse::<f64>().unwrap(), "{value}");
        }
        assert_eq!([0.0, f64::NAN, 1e-30, 1e30].map(three_digits), [0, NULL, NULL, NULL]);
    }
}
