use std::fs;

use serde_json::json;

use crate::bundles::with_bundle;
use crate::recordings::pick;
use crate::scratch::Scratch;

#[test]
fn every_job_repeats_from_its_folder_alone() {
    let replay = "--probe route-replay --set route-replay.from=ref --set route-replay.missing=skip";
    for line in [
        "run --input - --temperature 1 --seed 4 --max-tokens 5 --probe x.kprobe --set calm.scale=3 --probe route-dump"
            .to_owned(),
        "run --max-tokens 2 --probe t=test.wasm --set t.act=tell --set t.data=in.jsonl --format csv".to_owned(),
        "score --input in.jsonl --by topic --probe top-p --precision bf16".to_owned(),
        "sweep --input in.jsonl --layers 2 --mode swap --seed 3".to_owned(),
        "record --input in.jsonl --max-tokens 9 --goldens goldens.json --set route-dump.layers=1".to_owned(),
        format!("record --follow ref --precision bf16 --whole-layers 1 {replay}"),
    ] {
        let (here, there) = (with_bundle(), Scratch::new());
        here.write_lines(
            "in.jsonl",
            &[json!({"text": "the river", "topic": "a", "top-p.p": 0.5}), json!({"text": "a heron", "topic": "b"})],
        );
        here.kengine("record --model tiny --input in.jsonl --max-tokens 3 --out ref").succeeds();
        let mut launch = here.kengine(&format!("{line} --model tiny --out first"));
        launch.0.stdin(fs::File::open(here.path("in.jsonl")).unwrap());
        launch.succeeds();
        fs::rename(here.path("first"), there.path("sent")).unwrap();
        drop(here);
        fs::remove_file(there.path("test.wasm")).unwrap();

        for (from, to) in [("sent", "second"), ("second", "third")] {
            let summary = there.kengine(&format!("rerun {from} --out {to}")).summary();
            assert_eq!(pick(&summary, "same different changes"), json!([true, [], []]), "{line}");
            assert!(summary["files"].as_u64() >= Some(4));
        }
        assert!(!there.path("goldens.json").exists() && !there.path("first").exists());
    }
}

#[test]
fn other_results_fail_and_other_probes_or_models_are_refused() {
    let scratch = Scratch::new();
    scratch.add_model("tiny-f32");
    let first = || {
        scratch
            .kengine(
                "run --model tiny --prompt sea --max-tokens 3 --probe bare.wasm --probe route-dump --out first --force",
            )
            .succeeds()
    };
    first();
    scratch.kengine("run --model tiny --prompt hill --max-tokens 3 --probe route-dump --out other").succeeds();
    scratch.write("first/route-dump/routes.parquet", scratch.bytes("other/route-dump/routes.parquet"));
    scratch.write("first/passes.parquet", "damaged");
    fs::remove_file(scratch.path("first/probes.log")).unwrap();
    scratch.write("first/route-dump/.DS_Store", "");
    scratch.edit_json("first/run.json", |record| record["summary"]["generated_tokens"] = json!(9));
    // Another version of the library would write the same rows.
    let mut items = scratch.bytes("first/items.parquet");
    let writer = items.windows(10).position(|word| word == b"parquet-rs").unwrap();
    items[writer] = b'P';
    scratch.write("first/items.parquet", items);
    let summary: serde_json::Value =
        serde_json::from_str(&scratch.kengine("rerun first --json").exits_with(1).stdout).unwrap();
    assert_eq!(
        summary["different"],
        json!(["passes.parquet", "probes.log", "route-dump/routes.parquet", "run.json (its summary)"])
    );

    scratch.kengine("rerun first --out first --force").fails(&["would destroy"]);
    scratch.kengine("rerun first --model tiny-f32").fails(&["not the model that ran"]);
    scratch.write("first/_inputs/bare.wasm", scratch.bytes("test.wasm"));
    scratch.kengine("rerun first").fails(&["bare.wasm has changed"]);
    first();
    scratch.edit_json("first/run.json", |record| record["command"] = json!(["kengine", "probe", "new", "made"]));
    scratch.kengine("rerun first").fails(&["not that of its job"]);
    scratch.edit_json("first/run.json", |record| record["finished"] = json!(false));
    scratch.kengine("rerun first").fails(&["unfinished"]);
}

#[test]
fn the_plan_is_what_reruns_and_a_folder_without_one_keeps_its_own_defaults() {
    let scratch = Scratch::new();
    scratch.kengine("run --model tiny --prompt sea --max-tokens 3 --ignore-eos --out first").succeeds();
    let plan = scratch.json("first/run.json")["plan"].clone();
    assert_eq!(pick(&plan, "job max_tokens format"), json!(["run", 3, "parquet"]));
    assert_eq!(pick(&plan["model"], "precision batch_tokens date"), json!(["f32", 512, "2025-01-01"]));

    scratch.edit_json("first/run.json", |record| record["command"] = json!(["kengine", "run", "--no-such-flag"]));
    assert_eq!(scratch.kengine("rerun first").summary()["same"], true);

    scratch.edit_json("first/run.json", |record| record["plan"]["max_tokens"] = json!(2));
    assert!(scratch.kengine("rerun first").exits_with(1).stdout.contains("generation was"));

    // This is the record of a release that had no plans, and whose default was 3 tokens.
    scratch.edit_json("first/run.json", |record| {
        record.as_object_mut().unwrap().retain(|key, _| key != "plan" && key != "recipe");
        record["command"] = json!("kengine run --model tiny --prompt sea --ignore-eos".split(' ').collect::<Vec<_>>());
    });
    assert_eq!(scratch.kengine("rerun first --out second").summary()["same"], true);
    assert_eq!(scratch.json("second/run.json")["plan"]["max_tokens"], 3);
}
