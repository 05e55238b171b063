//! The oracle's small corpus, and what it expects of a measurement on it.

use serde_json::Value as Json;

use crate::fixtures::{self, assert_near, index, list, number};
use crate::scratch::Scratch;

/// For one token's NLL or KL. Rounding errors are independent, so that of a mean falls with the root of the count.
const TOKEN_TOLERANCE: f64 = 2e-5;
pub const ALL: [usize; 7] = [0, 1, 2, 3, 4, 5, 6];
/// The items with each value of the label `domain`.
pub const DOMAINS: [(Option<&str>, &[usize]); 3] = [(Some("a"), &[0, 2, 4]), (Some("b"), &[1, 3, 6]), (None, &[5])];

pub struct Oracle(pub Json);

/// The corpus is in `in.jsonl`.
pub fn corpus() -> (Scratch, Oracle) {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("scores"));
    scratch.write_lines("in.jsonl", list(&facts["items"]));
    (scratch, Oracle(facts))
}

/// `[[3, 7], [5, 1]]` as `3:7,5:1`.
pub fn spell(cells: &Json) -> String {
    list(cells).iter().map(|cell| format!("{}:{}", cell[0], cell[1])).collect::<Vec<_>>().join(",")
}

pub fn cell(row: &Json) -> String {
    format!("{}:{}", row["layer"], row["expert"])
}

impl Oracle {
    /// Of an item's only sequence, or its right choice.
    pub fn sequence(&self, model: &str, item: usize) -> &Json {
        &self.0[model][item][self.0["items"][item].get("answer").map_or(0, index)]
    }

    pub fn tokens(&self, items: &[usize]) -> f64 {
        items.iter().map(|&item| list(&self.sequence("untouched", item)["nll"]).len() as f64).sum()
    }

    pub fn nll(&self, model: &str, items: &[usize]) -> f64 {
        items.iter().flat_map(|&item| list(&self.sequence(model, item)["nll"])).map(number).sum::<f64>()
            / self.tokens(items)
    }

    /// `sums` has each item's change in NLL, KL and flips.
    #[track_caller]
    pub fn assert_effect(&self, got: &Json, sums: &Json, items: &[usize], case: &str) {
        let [delta_nll, kl, flips] = [0, 1, 2].map(|at| items.iter().map(|&item| number(&sums[item][at])).sum::<f64>());
        if got["kl"].is_null() {
            assert!(kl.abs() < 1e-6 && got["unobserved"] == true && got["delta_nll"].is_null(), "{case}: {got}");
            return;
        }
        let tolerance = TOKEN_TOLERANCE / self.tokens(items).sqrt();
        assert_near(number(&got["delta_nll"]), delta_nll / self.tokens(items), tolerance, case);
        assert_near(number(&got["kl"]), kl / self.tokens(items), tolerance, case);
        assert_eq!(number(&got["flips"]), flips, "{case}");
    }
}
