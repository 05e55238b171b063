//! A sweep's figures.

use serde_json::{Value as Json, json};

use crate::corpus::{ALL, DOMAINS, cell, corpus, spell};
use crate::fixtures::{assert_near, index, list, number};

also_on_gpu!(
    proxies_match_transformers_and_need_no_ablation,
    an_expert_that_no_token_reached_has_no_effect_figures,
    the_strongest_cells_are_confirmed_at_sequence_scope,
);

const SWEEP: &str = "sweep --input in.jsonl";
const MODES: [&str; 4] = ["zero", "route-around", "swap --replacement 6", "mask"];

fn first_word(mode: &str) -> &str {
    mode.split(' ').next().unwrap()
}

fn effect(row: &Json) -> [Option<f64>; 5] {
    ["delta_nll", "delta_nll_low", "delta_nll_high", "kl", "flips"].map(|name| row[name].as_f64())
}

#[test]
fn each_mode_and_scope_matches_transformers() {
    let (scratch, oracle) = corpus();
    for (mode, scope) in MODES.into_iter().flat_map(|mode| [(mode, "sequence"), (mode, "token")]) {
        let case = format!("{} {scope}", first_word(mode));
        let (expected, line) = (&oracle.0[&case], format!("{SWEEP} --mode {mode} --scope {scope} --by domain"));
        let summary = scratch.job(&line).summary();
        assert_near(number(&summary["untouched_nll"]), oracle.nll("untouched", &ALL), 1e-5, &case);
        let cells = scratch.table("cells");
        assert!(cells.iter().map(cell).eq(expected.as_object().unwrap().keys().cloned()));
        for row in &cells {
            oracle.assert_effect(row, &expected[cell(row)], &ALL, &format!("{case} {}", cell(row)));
            assert_eq!(json!([row["mode"], row["scope"]]), json!([first_word(mode), scope]));
        }
        let by_label = scratch.table("cells_by_label");
        assert_eq!(by_label.len(), 3 * cells.len());
        for (row, (value, items)) in by_label.iter().zip(DOMAINS.iter().cycle()) {
            assert_eq!(row["value"].as_str(), *value);
            oracle.assert_effect(row, &expected[cell(row)], items, &format!("{case} {value:?}"));
        }
        for flags in ["--batch-tokens 1", "--batch-tokens 13 --threads 3", "--batch-tokens 100"] {
            scratch.job(&format!("{line} {flags}")).succeeds();
            let again = scratch.table("cells");
            again.iter().for_each(|row| oracle.assert_effect(row, &expected[cell(row)], &ALL, flags));
            assert!(again == cells, "{case} {flags}");
        }

        let set = &oracle.0[format!("{case} set")];
        for batch in [2048, 11] {
            let line = format!("{line} --together {} --random-sets 1 --batch-tokens {batch}", spell(&set["cells"]));
            oracle.assert_effect(&scratch.job(&line).summary()["together"], &set["sums"], &ALL, &line);
        }
    }
}

#[test]
fn sequence_scope_has_the_bits_of_a_plain_run() {
    let (scratch, _) = corpus();
    for mode in ["zero", "route-around", "swap", "mask", "mask --precision bf16"] {
        scratch.job(&format!("{SWEEP} --mode {mode} --experts 2,5 --batch-tokens 50")).succeeds();
        let mut rows = scratch.table("cells");
        scratch.job(&format!("{SWEEP} --mode {mode} --together 2:1,0:3,1:4 --random-sets 2")).succeeds();
        rows.extend(scratch.table("sets"));
        for row in rows {
            let replacement = row["replacement"].as_u64().map_or(String::new(), |id| format!(":{id}"));
            let cells = row["cells"].as_str().map_or(cell(&row) + &replacement, str::to_owned);
            let line =
                format!("score --input in.jsonl --probe ablate --set ablate.mode={mode} --set ablate.cells={cells}");
            assert_eq!(effect(&row), effect(&scratch.job(&line).summary()), "{line}");
        }
    }
}

#[test]
fn only_what_can_change_is_run_again() {
    let (scratch, oracle) = corpus();
    scratch.write_lines("in.jsonl", &[oracle.0["items"][1].clone()]);
    scratch.job("score --input in.jsonl --probe route-dump").succeeds();
    let routes = scratch.table("route-dump/routes");
    for scope in ["sequence", "token"] {
        scratch.job(&format!("{SWEEP} --scope {scope}")).succeeds();
        for row in scratch.table("cells") {
            let routed: Vec<usize> = routes
                .iter()
                .filter(|route| cell(route) == cell(&row))
                .map(|route| index(&route["position"]))
                .collect();
            let rerun = if scope == "token" || row["layer"] == 2 { routed.len() } else { 69 - routed[0] };
            assert_eq!(json!([row["routed"], row["rerun"], row["delta_nll_low"]]), json!([routed.len(), rerun, null]));
        }
    }
}

#[test]
fn proxies_match_transformers_and_need_no_ablation() {
    let (scratch, oracle) = corpus();
    let fed: usize = ALL.iter().map(|&item| list(&oracle.sequence("untouched", item)["input_ids"]).len() - 1).sum();
    for flags in ["--proxies-only", ""] {
        scratch.job(&format!("{SWEEP} {flags}")).succeeds();
        assert_eq!(scratch.table("cells").len(), 21);
        for row in scratch.table("cells") {
            let expected = &oracle.0["proxies"][cell(&row)];
            for name in ["routed", "mean_gate", "mean_norm", "reap"] {
                assert_near(number(&row[name]), number(&expected[name]), 1e-5 * number(&expected[name]), name);
            }
            assert_eq!(row["frequency"], number(&expected["routed"]) / fed as f64);
            assert!(["mode", "rerun", "kl", "flips"].iter().all(|name| row[name].is_null() != flags.is_empty()));
        }
    }

    // Without ties, Spearman's coefficient is 1 - 6 * sum(d^2) / (n * (n^2 - 1)).
    let naive = |rows: &[Json]| {
        let rank = |row: &Json, name: &str| {
            rows.iter().filter(|other| number(&other[name]) < number(&row[name])).count() as f64
        };
        let n = rows.len() as f64;
        1.0 - 6.0 * rows.iter().map(|row| (rank(row, "reap") - rank(row, "kl")).powi(2)).sum::<f64>()
            / (n * (n * n - 1.0))
    };
    let (cells, agreement) = (scratch.table("cells"), scratch.table("agreement"));
    let row = agreement.iter().find(|row| row["proxy"] == "reap" && row["effect"] == "kl").unwrap();
    assert_near(number(&row["spearman"]), naive(&cells), 1e-12, "all");
    assert_near(number(&row["spearman_within_layers"]), cells.chunks(7).map(naive).sum::<f64>() / 3.0, 1e-12, "layers");
}

#[test]
fn an_expert_that_no_token_reached_has_no_effect_figures() {
    let (scratch, _) = corpus();
    scratch.write_lines("in.jsonl", &vec![json!({"input_ids": [7, 9]}); 5]);
    for flags in ["", "--scope token", "--mode mask"] {
        let printed = scratch.job(&format!("{SWEEP} {flags}")).succeeds();
        assert!(printed.stdout.contains("12 of 21 cells are unobserved") && printed.stderr.contains("estimated cost"));
        for row in scratch.table("cells") {
            let unobserved = row["routed"] == 0;
            assert_eq!((row["unobserved"] == true, row["reap"].is_null()), (unobserved, unobserved));
            assert_eq!(effect(&row).map(|figure| figure.is_none()), [unobserved; 5]);
        }
    }
}

#[test]
fn sampling_is_unbiased_and_widens_the_interval() {
    const SEEDS: usize = 60;
    let (scratch, _) = corpus();
    let item = |item: u32| json!({"input_ids": (0..12).map(|at| (item * 53 + at * at * 7) % 301).collect::<Vec<_>>()});
    scratch.write_lines("in.jsonl", &(0..20).map(item).collect::<Vec<_>>());
    let cells = |flags: &str| {
        scratch.job(&format!("{SWEEP} --scope token --layers 1 {flags}")).succeeds();
        scratch.table("cells")
    };
    let (whole, sampled) =
        (cells(""), (0..SEEDS).map(|seed| cells(&format!("--samples 12 --seed {seed}"))).collect::<Vec<_>>());
    assert_eq!(cells("--samples 1000"), whole);
    assert_eq!(cells("--samples 12 --batch-tokens 9 --experts 3"), sampled[0][3..4]);
    for (at, exact) in whole.iter().enumerate() {
        assert!(number(&exact["rerun"]) > 24.0 && sampled.iter().all(|rows| rows[at]["rerun"] == 12));
        let mean = |of: &dyn Fn(&Json) -> f64| sampled.iter().map(|rows| of(&rows[at])).sum::<f64>() / SEEDS as f64;
        for name in ["kl", "delta_nll", "flips"] {
            let error = |row: &Json| number(&row[name]) - number(&exact[name]);
            let standard_error = (mean(&|row| error(row).powi(2)) / SEEDS as f64).sqrt();
            assert!(mean(&error).abs() < 3.5 * standard_error, "{name} of {}", cell(exact));
        }
        let width = |row: &Json| number(&row["delta_nll_high"]) - number(&row["delta_nll_low"]);
        assert!(mean(&width) > 1.3 * width(exact));
    }
}

#[test]
fn each_label_scales_up_its_own_part_of_a_sample() {
    let (scratch, _) = corpus();
    scratch.job(&format!("{SWEEP} --scope token --samples 3 --by domain")).succeeds();
    let by_item = scratch.table("cell_items");
    for (row, (_, items)) in scratch.table("cells_by_label").iter().zip(DOMAINS.iter().cycle()) {
        let own = by_item.iter().filter(|item| cell(item) == cell(row) && items.contains(&index(&item["item"])));
        let flips =
            own.map(|item| number(&item["flips"])).sum::<f64>() * (number(&row["changed"]) / number(&row["rerun"]));
        assert_eq!(row["flips"].as_f64(), (row["rerun"] != 0).then_some(flips));
    }
}

#[test]
fn the_strongest_cells_are_confirmed_at_sequence_scope() {
    let (scratch, oracle) = corpus();
    let summary = scratch.job(&format!("{SWEEP} --scope token --confirm 4")).summary();
    let kl = |sums: &Json| list(sums).iter().map(|sums| number(&sums[1])).sum::<f64>();
    let mut ranked: Vec<_> = oracle.0["zero token"].as_object().unwrap().iter().collect();
    ranked.sort_by(|a, b| kl(b.1).total_cmp(&kl(a.1)));
    let confirmed = scratch.table("cells").split_off(21);
    assert!(confirmed.iter().map(cell).eq(ranked[..4].iter().map(|(name, _)| name.to_string())));
    assert!(list(&summary["confirmed"]).iter().map(cell).eq(confirmed.iter().map(cell)));
    for row in confirmed {
        assert_eq!(row["scope"], "sequence");
        oracle.assert_effect(&row, &oracle.0["zero sequence"][cell(&row)], &ALL, "confirmed");
    }
    for row in scratch.table("cell_items") {
        let expected = &oracle.0[format!("zero {}", row["scope"].as_str().unwrap())][cell(&row)][index(&row["item"])];
        assert_near(number(&row["total_kl"]), number(&expected[1]), 1e-4, "an item");
    }
}

#[test]
fn random_sets_match_the_given_one_in_size_and_layers() {
    let (scratch, _) = corpus();
    let together = &scratch.job(&format!("{SWEEP} --together 2:1,0:3,0:4")).summary()["together"];
    let sets = scratch.table("sets");
    let names: std::collections::BTreeSet<&str> = sets.iter().map(|set| set["cells"].as_str().unwrap()).collect();
    assert!(sets.len() == 21 && names.len() == 21 && sets[0]["cells"] == "0:3,0:4,2:1");
    assert!(names.iter().all(|cells| cells.split(',').map(|cell| &cell[..1]).eq(["0", "0", "2"])));
    let as_strong = sets.iter().filter(|set| number(&set["kl"]) >= number(&sets[0]["kl"])).count();
    assert_eq!(together["p_value"], as_strong as f64 / 21.0);
    assert_eq!(scratch.job(&format!("{SWEEP} --together 0:6")).summary()["together"]["random_sets"], 6);
}

#[test]
fn a_swap_draws_its_replacements_from_the_seed() {
    let (scratch, _) = corpus();
    let drawn = |flags: &str| {
        scratch.job(&format!("{SWEEP} --mode swap --scope token {flags}")).succeeds();
        scratch.table("cells").iter().map(|row| [index(&row["expert"]), index(&row["replacement"])]).collect::<Vec<_>>()
    };
    let all = drawn("");
    assert!(all.iter().all(|[expert, replacement]| expert != replacement));
    assert_eq!(drawn("--layers 1"), all[7..14]);
    assert_ne!(drawn("--seed 1"), all);
}

#[test]
fn an_impossible_sweep_is_refused_before_any_work() {
    let (scratch, _) = corpus();
    scratch.add_model("tiny-f16-shards");
    for (flags, cause) in [
        ("--layers 3", "--layers: layer 3 has no experts"),
        ("--layers=-1", "layer -1 has no experts"),
        ("--layers=", "the list is empty"),
        ("--experts 5-7", "--experts: expert 7 does not exist"),
        ("--experts 3-1", "runs backwards"),
        ("--samples 5", "needs --scope token"),
        ("--scope token --samples 0", "--samples"),
        ("--confirm 5", "needs --scope token"),
        ("--replacement 1", "needs --mode swap"),
        ("--mode swap --replacement 7", "expert 7 does not exist"),
        ("--mode swap --replacement 1 --experts 1", "cannot replace itself"),
        ("--mode swap --replacement 1 --together 0:1", "its own replacement"),
        ("--together 0:1,0:1", "given twice"),
        ("--together 0", "is not layer:expert"),
        ("--together 0:1 --layers 1", "cannot be used with"),
        ("--random-sets 3", "--together"),
        ("--mode mask --together 0:0,0:1,0:2,0:3,0:4", "leaves 2 experts in layer 0"),
        ("--mode mask --model tiny-f16-shards", "leaves 4 experts in layer 0"),
        ("--by topic", "they have domain"),
    ] {
        assert_eq!(scratch.job(&format!("{SWEEP} {flags}")).fails(&[cause]).stderr.lines().count(), 1);
    }
    assert!(!scratch.path("out").exists());
}
