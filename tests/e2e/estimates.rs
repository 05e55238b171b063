//! `sweep --method gradient`, and its checks on itself.

use serde_json::{Value as Json, json};

use crate::corpus::{DOMAINS, cell, corpus};
use crate::fixtures::{assert_near, index, list, number};
use crate::scratch::Scratch;

fn cells(scratch: &Scratch, flags: &str) -> (Json, Vec<Json>) {
    (scratch.job(&format!("sweep --input in.jsonl --mode mask {flags}")).summary(), scratch.table("cells"))
}

#[test]
fn an_estimate_says_that_it_is_one_and_shares_the_exact_sweeps_counts() {
    let (scratch, _) = corpus();
    let ((exact_summary, exact), (summary, estimated)) =
        (cells(&scratch, ""), cells(&scratch, "--method gradient --by domain"));
    assert_eq!(json!([summary["method"], summary["accuracy"]]), json!(["gradient", []]));
    assert_eq!(summary["untouched_nll"], exact_summary["untouched_nll"]);
    for (row, exact) in estimated.iter().zip(&exact) {
        for column in ["layer", "expert", "routed", "changed", "frequency", "reap", "mean_norm", "unobserved"] {
            assert_eq!(row[column], exact[column], "{column}");
        }
        assert_eq!(
            json!([row["method"], row["flips"], exact["method"], exact["first_order_nll"]]),
            json!(["gradient", null, "exact", null])
        );
        assert_near(
            number(&row["delta_nll"]),
            number(&row["first_order_nll"]) + number(&row["kl"]),
            1e-12,
            "delta_nll",
        );
        assert!(number(&row["kl_low"]) < number(&row["kl"]) && number(&row["kl"]) < number(&row["kl_high"]), "{row}");
    }
    assert_eq!(scratch.table("cells_by_label").len(), estimated.len() * DOMAINS.len());
    assert!(scratch.text("out/report.html").contains("an estimated KL"));
    let printed = scratch.job("sweep --input in.jsonl --method gradient").succeeds().stdout;
    assert!(printed.contains("by estimated KL") && printed.contains("nothing has checked them"), "{printed}");
}

#[test]
fn draws_depend_only_on_the_seed_the_item_and_the_position() {
    let (scratch, _) = corpus();
    let items = |flags: &str| {
        cells(&scratch, &format!("--method gradient {flags}"));
        let mut rows = scratch.table("cell_items");
        rows.retain(|row| row["layer"] == 1 && row["expert"] == 2 && index(&row["item"]) < 4);
        rows
    };
    let whole = items("");
    assert!(whole.len() > 1);
    for flags in ["--batch-tokens 7 --threads 1", "--layers 1 --experts 2", "--limit 4"] {
        assert_eq!(items(flags), whole, "{flags}");
    }
    assert_ne!(items("--seed 1"), whole);
}

#[test]
fn audited_and_confirmed_cells_are_exact_and_rate_the_estimates() {
    let (scratch, _) = corpus();
    let ((_, exact), (summary, rows)) =
        (cells(&scratch, ""), cells(&scratch, "--method gradient --audit 9 --confirm 5"));
    let (map, measured) = rows.split_at(exact.len());
    assert!((9..=14).contains(&measured.len()) && measured.iter().all(|row| exact.contains(row)));
    let names = |rows: &[Json]| rows.iter().map(cell).collect::<Vec<_>>();
    assert_eq!(names(list(&summary["confirmed"])), names(&list(&summary["strongest"])[..5]));

    for (accuracy, (sample, count)) in list(&summary["accuracy"]).iter().zip([("audited", 9), ("confirmed", 5)]) {
        let estimate = |row: &Json| number(&map.iter().find(|own| cell(own) == cell(row)).unwrap()["kl"]);
        let pairs: Vec<[f64; 2]> =
            list(&summary[sample]).iter().map(|row| [estimate(row), number(&row["kl"])]).collect();
        let rank = |pair: &[f64; 2], side: usize| pairs.iter().filter(|other| other[side] < pair[side]).count() as f64;
        let squares: f64 = pairs.iter().map(|pair| (rank(pair, 0) - rank(pair, 1)).powi(2)).sum();
        let mut ratios: Vec<f64> = pairs.iter().map(|[estimate, exact]| estimate / exact).collect();
        ratios.sort_by(f64::total_cmp);
        assert_eq!(json!([accuracy["sample"], accuracy["cells"]]), json!([sample, count]));
        assert_near(
            number(&accuracy["spearman"]),
            1.0 - 6.0 * squares / (count * (count * count - 1)) as f64,
            1e-12,
            sample,
        );
        assert_near(number(&accuracy["median_ratio"]), ratios[count / 2], 1e-12, sample);
    }
    assert!(scratch.text("out/report.html").contains("On 9 randomly chosen experts measured exactly"));
    assert_eq!(scratch.kengine("rerun out --out again").summary()["same"], true);
}

#[test]
fn what_gradients_cannot_do_is_refused_before_any_work() {
    let (scratch, _) = corpus();
    for (flags, cause) in [
        ("--method gradient --scope token", "takes no --scope token"),
        ("--method gradient --together 1:2", "measure --together exactly"),
        ("--method gradient --precision bf16", "--precision f32"),
        ("--draws 3", "--draws needs --method gradient"),
        ("--audit 3", "--audit needs --method gradient"),
    ] {
        scratch.job(&format!("sweep --input in.jsonl {flags}")).fails(&[cause]);
    }
    assert!(!scratch.path("out").exists());
}
