//! An expert whose output dwarfs its layer's, and whose effect an estimate can miss.

use serde_json::json;

use crate::corpus::corpus;
use crate::fixtures::list;
use crate::scratch::Scratch;

const CAVEAT: &str = "The figures of 2:0 may be thousands of times too small";

fn with_super_expert() -> Scratch {
    let (scratch, _) = corpus();
    scratch.scale_rows("tiny", "model.layers.2.block_sparse_moe.output_linear.weight", 36, 256.0);
    scratch
}

#[test]
fn a_sweep_warns_of_a_super_expert_until_it_is_measured_at_sequence_scope() {
    let scratch = with_super_expert();
    for (flags, warns) in [
        ("--method gradient", true),
        ("--scope token", true),
        ("--method gradient --confirm 21", false),
        ("--scope sequence", false),
        ("--proxies-only", false),
    ] {
        let printed = scratch.job(&format!("sweep --input in.jsonl {flags}")).succeeds();
        let named = &scratch.json("out/run.json")["summary"]["unchecked_super_experts"];
        assert_eq!(*named, if warns { json!([[2, 0]]) } else { json!([]) }, "{flags}");
        assert_eq!([printed.stdout.contains(CAVEAT), scratch.text("out/report.html").contains(CAVEAT)], [warns; 2]);
    }
}

#[test]
fn no_super_expert_is_pruned_on_an_estimate() {
    let scratch = with_super_expert();
    for (flags, is_removed) in [("--method gradient", false), ("--scope token", false), ("--scope sequence", true)] {
        let sweep = format!("sweep --model tiny --input in.jsonl {flags} --mode mask --out map --force");
        scratch.kengine(&sweep).succeeds();
        // The row of 2:0 is made to say that the expert is the weakest of all.
        scratch.edit_json("map/sweep.json", |sweep| sweep["cells"][2 * 7]["kl"] = 0.0.into());
        let printed = scratch.kengine("prune map --keep 6 --out small --force").succeeds();
        assert_eq!(list(&scratch.json("small/pruning.json")["removed"]).contains(&json!([2, 0])), is_removed);
        assert_eq!(printed.stderr.contains("include 1 super expert (2:0)"), is_removed);
    }
}
