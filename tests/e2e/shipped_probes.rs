//! `expert-atlas`, `steer` and `top-p`, against naive loops over what the dumps recorded.

use serde_json::json;

use crate::fixtures::{assert_near, assert_rows_near, index, number};
use crate::scratch::Scratch;

#[test]
fn the_atlas_goes_by_each_labels_rate() {
    let scratch = Scratch::new();
    let items =
        [("a", vec![5, 9, 20, 31, 47, 8, 8, 3]), ("b", vec![7, 7, 7]), ("c", vec![1, 2, 3, 4]), ("a", vec![40, 41])];
    scratch.write_lines("in.jsonl", &items.clone().map(|(topic, ids)| json!({"input_ids": ids, "topic": topic})));
    scratch.job("run --input in.jsonl --max-tokens 0 --probe expert-atlas --probe route-dump").succeeds();
    let (routes, experts) = (scratch.table("route-dump/routes"), scratch.table("expert-atlas/experts"));
    assert_eq!((experts.len(), scratch.table("expert-atlas/atlas").len()), (21, 63));
    for row in &experts {
        let hits = |label: &str| {
            let is_hit =
                |route: &&serde_json::Value| route["layer"] == row["layer"] && route["expert"] == row["expert"];
            routes.iter().filter(is_hit).filter(|route| items[index(&route["item"])].0 == label).count() as f64
        };
        let rates = [hits("a") / 10.0, hits("b") / 3.0, hits("c") / 4.0];
        let shares = rates.map(|rate| rate / rates.iter().sum::<f64>());
        assert_eq!(number(&row["routed"]), hits("a") + hits("b") + hits("c"));
        if row["routed"] == 0 {
            assert!(row["specialisation"].is_null() && row["top_label"].is_null());
            continue;
        }
        let entropy: f64 = shares.iter().filter(|&&share| share > 0.0).map(|share| -share * share.ln()).sum();
        assert_near(number(&row["specialisation"]), 1.0 - entropy / 3f64.ln(), 1e-12, "specialisation");
        let top = shares.iter().position(|share| shares.iter().all(|other| share >= other)).unwrap();
        assert_eq!(row["top_label"], ["a", "b", "c"][top]);
    }
    scratch.job("run --prompt sea --probe expert-atlas").fails(&["has no label"]);
    scratch.job("run --input in.jsonl --probe expert-atlas --set expert-atlas.label=x").fails(&["no label x"]);
}

#[test]
fn top_p_keeps_the_heaviest_slots_that_reach_the_share() {
    for (model, reweigh, renormalises) in
        [("tiny", true, true), ("tiny", false, false), ("glm4_moe", true, true), ("olmoe", true, false)]
    {
        let scratch = Scratch::with_reference(model);
        let flags = format!(
            "--model {model} --probe top-p --set top-p.p=0.6 --set top-p.layers=1 --set top-p.reweigh={reweigh}"
        );
        scratch.follow("thin", &flags).succeeds();
        let [before, after] =
            ["ref", "thin"].map(|folder| scratch.tensors(folder, "route", 0).remove("layers.1.weights").unwrap());
        let thinned = |weights: &Vec<f32>| {
            let total: f32 = weights.iter().sum();
            let heavier = |own: f32| weights.iter().filter(|&&other| other > own).sum::<f32>();
            let kept: Vec<f32> =
                weights.iter().map(|&own| if heavier(own) < 0.6 * total { own } else { 0.0 }).collect();
            let scale = if renormalises { total / kept.iter().sum::<f32>() } else { 1.0 };
            kept.into_iter().map(|weight| weight * scale).collect::<Vec<f32>>()
        };
        assert_rows_near(&after, &before.iter().map(thinned).collect::<Vec<_>>(), model);
        let kept = after.iter().flatten().filter(|&&weight| weight > 0.0).count();
        assert!(kept < before.concat().len() && scratch.lines("thin/top-p/kept.jsonl")[0]["kept"] == kept, "{model}");
    }
    let scratch = Scratch::with_reference("tiny");
    let kl = |p: f64| {
        number(&scratch.job(&format!("score --input in.jsonl --probe top-p --set top-p.p={p}")).summary()["kl"])
    };
    assert!(kl(1.0) == 0.0 && kl(0.5) > 1e-3);
    scratch.job("run --probe top-p --set top-p.p=0").fails(&["above 0"]);
}

#[test]
fn steering_biases_forces_and_adds() {
    let scratch = Scratch::with_reference("tiny");
    scratch
        .follow("pushed", "--probe steer --set steer.bias=0:2:1.5,0:4:-1 --set steer.scale=2 --set steer.force=2:6")
        .succeeds();
    let [plain, pushed] = ["ref", "pushed"].map(|folder| scratch.tensors(folder, "route", 0));
    let added = |rows: &[Vec<f32>], vector: &[f32]| -> Vec<Vec<f32>> {
        rows.iter().map(|row| row.iter().zip(vector).map(|(value, added)| value + added).collect()).collect()
    };
    assert_eq!(pushed["layers.0.scores"], added(&plain["layers.0.scores"], &[0.0, 0.0, 3.0, 0.0, -2.0, 0.0, 0.0]));
    let always_has =
        |routes: &crate::recordings::Tensors| routes["layers.2.experts"].iter().all(|row| row.contains(&6.0));
    assert!(always_has(&pushed) && !always_has(&plain));

    let vector: Vec<f32> = (0..36).map(|at| at as f32 / 8.0 - 2.0).collect();
    let header = format!("{:117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (36,), }");
    let bytes: Vec<u8> = vector.iter().flat_map(|value| value.to_le_bytes()).collect();
    let column = vector.iter().map(|value| format!("{value}\r\n")).collect::<String>();
    const ADD: &str = "--probe steer --set steer.vector=vector --set steer.stage=moe_in --set steer.layers=1";
    for file in [
        [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &bytes].concat(),
        json!(vector).to_string().into(),
        format!("\u{feff}{column}").into(),
    ] {
        scratch.write("vector", file);
        scratch.follow("pushed", ADD).succeeds();
        let [plain, pushed] =
            ["ref", "pushed"].map(|folder| scratch.tensors(folder, "stage", 1).remove("layers.1.moe_in").unwrap());
        assert_eq!(pushed, added(&plain, &vector));
    }
    scratch.write("vector", "1 2 3");
    for (flags, message) in [
        (ADD, "has 3 values"),
        ("--probe steer", "nothing to do"),
        ("--probe steer --set steer.vector=vector", "set layers"),
        ("--probe steer --set steer.vector=vector --set steer.layers=", "set layers"),
        ("--probe steer --set steer.vector=vector --set steer.layers=1 --set steer.stage=embed", "leave layers out"),
        ("--probe steer --set steer.bias=0:2", "not layer:expert:amount"),
        ("--probe steer --set steer.force=0:7", "expert 7 does not exist"),
    ] {
        scratch.follow("pushed", flags).fails(&[message]);
    }
}
