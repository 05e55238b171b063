//! The lines of `coli-ablate/1` and `/2`, each with its line break.

use anyhow::{Result, ensure};
use kengine_engine::Prediction;

use super::Schema;
use super::manifest::{Entry, Totals};
use super::printf::general;
use crate::measure::Scored;
use crate::{Cell, LoadedModel};

const TOP_K: usize = 32;

/// The value that colibri writes for a logit that does not exist.
const NO_LOGIT: f32 = -1e30;

impl Schema {
    pub(super) fn header(self, model: &LoadedModel, totals: &Totals) -> String {
        let info = model.info();
        let start = format!(r#"{{"t":"hdr","schema":"{}","vocab":{}"#, self.name(), info.vocab_size);
        let rest = match self {
            Self::One => format!(r#""topk":{TOP_K}"#),
            Self::Two => format!(
                r#""topk":{},"n_layers":{},"first_dense":{},"n_experts":{},"config_sha256":"{}","manifest_sha256":"{}","expected_items":{},"expected_targets":{}"#,
                TOP_K.min(info.vocab_size),
                info.layers,
                info.expert_layers.first().unwrap_or(&info.layers),
                info.experts,
                model.checkpoint().identity().config_sha256,
                totals.sha256,
                totals.items,
                totals.targets
            ),
        };
        format!("{start},{rest}}}\n")
    }

    pub(super) fn target(self, item: &str, scored: Scored, logits: &[f32]) -> Result<String> {
        let Prediction { gold, nll, rival, argmax, log_total, .. } = scored.prediction;
        let (position, correct) = (scored.position, u8::from(argmax == gold));
        let (gold_logit, rival) = (logits[gold as usize], if logits.len() == 1 { NO_LOGIT } else { rival });
        ensure!((gold_logit - rival).is_finite(), "the margin of item {item} at position {position} overflows");
        let [glogit, molo, mgn, amlogit] =
            [gold_logit, rival, gold_logit - rival, logits[argmax as usize]].map(|logit| general(logit, 6));
        let [nll, log_z] =
            [nll, log_total].map(|sum| if self == Self::One { format!("{sum:.6}") } else { general(sum, 17) });

        let mut best = unsorted_best(logits, TOP_K);
        if self == Self::One {
            best.resize(TOP_K, (-1, NO_LOGIT));
        }
        let digits = if self == Self::One { 5 } else { 17 };
        let tk =
            best.iter().map(|&(id, logit)| format!("[{id},{}]", general(logit, digits))).collect::<Vec<_>>().join(",");
        Ok(format!(
            r#"{{"t":"lg","item":{item},"pos":{position},"gold":{gold},"nll":{nll},"glogit":{glogit},"molo":{molo},"mgn":{mgn},"am":{argmax},"amlogit":{amlogit},"logZ":{log_z},"corr":{correct},"tk":[{tk}]}}"#
        ) + "\n")
    }

    pub(super) fn footer(self, Totals { sha256, items, targets, .. }: &Totals) -> String {
        let done = format!(
            r#"{{"t":"done","manifest_sha256":"{sha256}","completed_items":{items},"completed_targets":{targets}}}"#
        );
        if self == Self::Two { done + "\n" } else { String::new() }
    }
}

pub(super) fn item_header(Entry { item, n_prompt, mode, cells, tokens }: &Entry) -> String {
    let triple = |Cell { layer, expert, replacement }: &Cell| {
        format!("[{layer},{expert},{}]", replacement.map_or(-1, |id| id as i64))
    };
    let (count, length, cells) = (cells.len(), tokens.len(), cells.iter().map(triple).collect::<Vec<_>>().join(","));
    format!(
        r#"{{"t":"ah","item":{item},"mode":{mode},"ncells":{count},"T":{length},"n_prompt":{n_prompt},"cells":[{cells}]}}"#
    ) + "\n"
}

/// Returns the top-k token ids and logits in colibri's order, which is not sorted: each later id takes the first slot
/// that holds the minimum, if its logit is greater.
fn unsorted_best(logits: &[f32], count: usize) -> Vec<(i64, f32)> {
    let mut ids = (0..).zip(logits.iter().copied());
    let mut slots: Vec<(i64, f32)> = ids.by_ref().take(count).collect();
    let weakest =
        |slots: &[(i64, f32)]| (0..slots.len()).fold(0, |at, next| if slots[next].1 < slots[at].1 { next } else { at });
    let mut at = weakest(&slots);
    for (id, logit) in ids {
        if logit > slots[at].1 {
            slots[at] = (id, logit);
            at = weakest(&slots);
        }
    }
    slots
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_written_as_colibri_writes_it() {
        let logits = [0.1, -1.0, 2.5, 2.0];
        let scored = Scored {
            position: 1,
            prediction: Prediction::new(kengine_engine::Kernel::fastest(), &logits, 3),
            untouched: None,
        };
        let line = |nll: &str, log_z: &str, tk: &str| {
            format!(
                r#"{{"t":"lg","item":0,"pos":1,"gold":3,"nll":{nll},"glogit":2,"molo":2.5,"mgn":-0.5,"am":2,"amlogit":2.5,"logZ":{log_z},"corr":0,"tk":[{tk}]}}"#
            ) + "\n"
        };
        let exact = line("1.0466440151346088", "3.0466440151346088", "[0,0.10000000149011612],[1,-1],[2,2.5],[3,2]");
        assert_eq!(Schema::Two.target("0", scored, &logits).unwrap(), exact);
        let padded = "[0,0.1],[1,-1],[2,2.5],[3,2]".to_owned() + &",[-1,-1e+30]".repeat(28);
        assert_eq!(Schema::One.target("0", scored, &logits).unwrap(), line("1.046644", "3.046644", &padded));
        assert_eq!(unsorted_best(&[0.0, 0.0, 1.0], 2), [(2, 1.0), (1, 0.0)]);
    }
}
