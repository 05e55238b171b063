//! What a sweep says of one label against the rest, and of a set against sets that are used as often.

use serde_json::{Value as Json, json};

use crate::corpus::cell;
use crate::fixtures::{assert_near, index, list, number};
use crate::scratch::Scratch;

/// Items of the kind `low` have only low token ids, so that they are routed unlike the others.
fn scratch() -> Scratch {
    let (scratch, kinds) = (Scratch::new(), [("low", 3, 9), ("high", 150, 140), ("wide", 3, 290)]);
    let item = |item: usize| {
        let (kind, first, range) = kinds[item % 3];
        json!({"input_ids": (0..12 + item).map(|at| first + (item * 53 + at * at * 7) % range).collect::<Vec<_>>(), "kind": kind})
    };
    scratch.write_lines("in.jsonl", &(0..24).map(item).collect::<Vec<_>>());
    scratch
}

#[test]
fn a_contrast_is_the_kl_of_a_labels_items_less_that_of_all_others() {
    let scratch = scratch();
    for method in ["exact", "gradient"] {
        let line = format!("sweep --input in.jsonl --by kind --method {method}");
        let summary = scratch.job(&line).summary();
        let (contrasts, items, by_item) =
            (scratch.table("contrasts"), scratch.table("items"), scratch.table("cell_items"));
        assert_eq!((contrasts.len(), list(&summary["contrasts"]).len()), (3 * 21, 3 * 5));
        for row in &contrasts {
            let [own, rest] = [true, false].map(|is_own| {
                let is_in = |item: usize| (items[item]["kind"] == row["value"]) == is_own;
                let rows = by_item.iter().filter(|own| cell(own) == cell(row) && is_in(index(&own["item"])));
                let tokens: usize = (0..24).filter(|&item| is_in(item)).map(|item| 11 + item).sum();
                rows.map(|own| number(&own["total_kl"])).sum::<f64>() / tokens as f64
            });
            for (column, expected) in [("kl", own), ("rest_kl", rest), ("contrast", own - rest)] {
                assert_near(number(&row[column]), expected, 1e-12, column);
            }
            assert!(number(&row["contrast_low"]) < own - rest && own - rest < number(&row["contrast_high"]), "{row}");
        }
        for rows in contrasts.chunks(21) {
            assert!(rows.iter().map(|row| index(&row["rank"])).eq(1..=21));
            assert!(rows.is_sorted_by(|a, b| number(&a["contrast"]) >= number(&b["contrast"])));
        }
        let printed = scratch.job(&line).succeeds().stdout;
        let first = printed
            .lines()
            .find(|line| line.contains(contrasts[0]["value"].as_str().unwrap()) && line.contains("kind"));
        assert!(first.unwrap().contains(&cell(&contrasts[0])), "{printed}");
    }
}

#[test]
fn a_contrast_has_no_interval_if_one_item_holds_all_of_a_sides_sample() {
    let scratch = scratch();
    scratch.job("sweep --input in.jsonl --by kind --scope token --samples 5").succeeds();
    let [items, by_item, by_label] = ["items", "cell_items", "cells_by_label"].map(|name| scratch.table(name));
    let lone_side = |row: &Json| {
        let is_lone = [true, false].into_iter().any(|is_own| {
            let is_in = |own: &Json, kind: &Json| cell(own) == cell(row) && (*kind == row["value"]) == is_own;
            let is_sample = by_label.iter().any(|own| is_in(own, &own["value"]) && own["rerun"] != own["changed"]);
            is_sample && by_item.iter().filter(|own| is_in(own, &items[index(&own["item"])]["kind"])).count() == 1
        });
        assert_eq!([row["contrast_low"].is_null(), row["contrast_high"].is_null()], [is_lone; 2], "{row}");
        is_lone
    };
    let found: Vec<bool> = scratch.table("contrasts").iter().map(lone_side).collect();
    assert!(found.contains(&true) && found.contains(&false));
}

#[test]
fn a_confirmed_cells_contrast_is_the_exact_one_and_the_others_are_marked_as_estimates() {
    let scratch = scratch();
    scratch.job("sweep --input in.jsonl --by kind").succeeds();
    let exact = scratch.table("contrasts");
    assert!(exact.iter().all(|row| row["is_estimate"] == false));
    for estimate in ["--scope token --samples 6", "--method gradient"] {
        let line = format!("sweep --input in.jsonl --by kind --confirm 12 {estimate}");
        let summary = scratch.job(&line).summary();
        let confirmed: Vec<String> = list(&summary["confirmed"]).iter().map(cell).collect();
        let (checks, estimates): (Vec<_>, Vec<_>) =
            scratch.table("contrasts").into_iter().partition(|row| confirmed.contains(&cell(row)));
        assert_eq!(checks.len(), 3 * 12);
        for row in &checks {
            let expected = exact.iter().find(|own| cell(own) == cell(row) && own["value"] == row["value"]).unwrap();
            for column in
                ["kl", "rest_kl", "contrast", "contrast_low", "contrast_high", "method", "scope", "is_estimate"]
            {
                assert_eq!(row[column], expected[column], "{column} of {row}");
            }
        }
        assert!(!estimates.is_empty() && estimates.iter().all(|row| row["is_estimate"] == true));
        let listed = list(&summary["contrasts"]).iter().filter(|row| confirmed.contains(&cell(row))).count();
        let printed = scratch.job(&line).succeeds().stdout;
        assert!(listed > 0 && printed.matches("measured again, exactly").count() == listed, "{printed}");
    }
}

#[test]
fn matched_sets_are_used_about_as_often_and_each_label_has_its_p_values() {
    let scratch = scratch();
    scratch.job("sweep --input in.jsonl --proxies-only").succeeds();
    let proxies = scratch.table("cells");
    let frequency_of = |name: &str| number(&proxies.iter().find(|row| cell(row) == name).unwrap()["frequency"]);
    let busiest = |layer: &[Json]| cell(layer.iter().max_by_key(|row| index(&row["routed"])).unwrap());
    let given: Vec<String> = proxies.chunks(7).map(busiest).collect();
    let line = format!("sweep --input in.jsonl --by kind --random-sets 6 --together {}", given.join(","));
    let together = scratch.job(&line).summary()["together"].take();

    let (sets, matched) = (scratch.table("sets"), scratch.table("matched_sets"));
    assert_eq!((sets.len(), matched.len()), (7, 6));
    for row in sets.iter().chain(&matched) {
        let cells = row["cells"].as_str().unwrap().split(',');
        assert_near(number(&row["frequency"]), cells.map(frequency_of).sum::<f64>() / 3.0, 1e-12, "frequency");
    }
    assert!(matched.iter().all(|row| row["cells"] != given.join(",")));
    let gap = |kind: &str| number(&together["frequency"]) - number(&together[&format!("{kind}_median_frequency")]);
    assert!(gap("matched") < gap("random"), "{together}");

    assert_eq!(list(&together["labels"]).len(), 3);
    for label in list(&together["labels"]) {
        for (table, field) in [("sets_by_label", "p_value"), ("matched_sets_by_label", "matched_p_value")] {
            let rows = scratch.table(table);
            let others = rows.iter().filter(|row| row["value"] == label["value"] && row["is_random"] == true);
            let as_strong = others.filter(|row| row["kl"].as_f64() >= label["kl"].as_f64()).count();
            assert_eq!(number(&label[field]), (1 + as_strong) as f64 / 7.0, "{field}");
        }
    }
}
