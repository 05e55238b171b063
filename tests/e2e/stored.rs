//! What users stored with each released format must open in every later version. The archives are never rewritten.

use flate2::read::GzDecoder;
use serde_json::Value as Json;

use crate::fixtures;
use crate::scratch::Scratch;

/// A later release may add fields, but must keep every value.
fn assert_holds(stored: &Json, now: &Json) {
    match stored {
        Json::Object(fields) => fields.iter().for_each(|(key, value)| assert_holds(value, now.get(key).expect(key))),
        Json::Array(values) if values.len() == fixtures::list(now).len() => {
            values.iter().zip(fixtures::list(now)).for_each(|(value, other)| assert_holds(value, other));
        }
        _ => assert_eq!(stored, now),
    }
}

fn unpacked(archive: &str) -> Scratch {
    let scratch = Scratch::new();
    let archive = std::fs::File::open(fixtures::path(&format!("stored/{archive}.tar.gz"))).unwrap();
    tar::Archive::new(GzDecoder::new(archive)).unpack(scratch.path("")).unwrap();
    scratch
}

/// Merges the two shards of each folder, which must give what the unsharded job stored.
fn assert_merges(scratch: &Scratch, folders: &[&str]) {
    for &folder in folders {
        let mut merged = scratch.kengine(&format!("merge {folder}-0 {folder}-1")).summary();
        merged["out"] = folder.into();
        assert_holds(&scratch.json(&format!("{folder}/run.json"))["summary"], &merged);
    }
}

#[test]
fn folders_shards_recordings_and_bundles_of_version_1_still_open() {
    let scratch = unpacked("v1");
    for folder in ["run", "score", "sweep", "recording"] {
        scratch.kengine(&format!("report {folder}")).succeeds();
        assert_eq!(scratch.kengine(&format!("rerun {folder}")).summary()["same"], true, "{folder}");
    }
    assert_merges(&scratch, &["sweep", "score"]);
    scratch.kengine("prune sweep --keep 5 --out small").succeeds();
    scratch.kengine("record --model tiny --follow recording --out followed").succeeds();
    assert_eq!(scratch.kengine("compare recording followed").summary()["kl"], 0.0);
    scratch.job("run --prompt sea --max-tokens 1 --probe counter.kprobe").succeeds();
    assert!(!scratch.table("c-counter/counts").is_empty());
}

/// These folders hold their plans, and the bundle and the folder `probed` hold a probe that was built for WIT 0.1.1.
#[test]
fn folders_of_version_1_with_plans_and_a_pruning_still_open() {
    let scratch = unpacked("v1-with-plans");
    for folder in ["run", "score", "probed", "sampled", "estimated", "patched", "recording"] {
        scratch.kengine(&format!("report {folder}")).succeeds();
        assert_eq!(scratch.kengine(&format!("rerun {folder}")).summary()["same"], true, "{folder}");
    }
    assert_merges(&scratch, &["score", "estimated"]);
    for (job, folder, kl) in [("compare", "compared", "/kl"), ("explain", "explained", "/comparison/kl")] {
        scratch.kengine(&format!("report {folder}")).succeeds();
        let now = scratch.kengine(&format!("{job} recording rounded")).summary();
        let stored = &scratch.json(&format!("{folder}/run.json"))["summary"];
        assert!(stored.pointer(kl).and_then(Json::as_f64) > Some(0.0));
        assert_eq!((now.pointer(kl), &now["verdict"]), (stored.pointer(kl), &stored["verdict"]), "{job}");
    }

    scratch.kengine("report pruned").succeeds();
    let (pruning, record) = (scratch.json("pruned/pruning.json"), scratch.json("pruned/run.json"));
    for choice in ["--keep 5 --rounds 2", "--remove pruned/pruning.json"] {
        let now = scratch.kengine(&format!("prune estimated {choice} --out again --force")).summary();
        assert_eq!([&now["removed"], &now["kl"]], [&pruning["removed"], &record["summary"]["kl"]], "{choice}");
        assert_eq!(scratch.bytes("again/model.safetensors"), scratch.bytes("pruned/model.safetensors"));
    }

    scratch.job("score --input in.csv --probe gradients.kprobe").succeeds();
    assert!(!scratch.table("expert-gradients/gradients").is_empty());
    assert_eq!(scratch.table("expert-gradients/gradients"), scratch.lines("probed/expert-gradients/gradients.jsonl"));
}
