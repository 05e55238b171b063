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

#[test]
fn folders_shards_recordings_and_bundles_of_version_1_still_open() {
    let scratch = Scratch::new();
    let archive = std::fs::File::open(fixtures::path("stored/v1.tar.gz")).unwrap();
    tar::Archive::new(GzDecoder::new(archive)).unpack(scratch.path("")).unwrap();

    for folder in ["run", "score", "sweep", "recording"] {
        scratch.kengine(&format!("report {folder}")).succeeds();
        assert_eq!(scratch.kengine(&format!("rerun {folder}")).summary()["same"], true, "{folder}");
    }
    for job in ["sweep", "score"] {
        let mut merged = scratch.kengine(&format!("merge {job}-0 {job}-1")).summary();
        merged["out"] = job.into();
        assert_holds(&scratch.json(&format!("{job}/run.json"))["summary"], &merged);
    }
    scratch.kengine("prune sweep --keep 5 --out small").succeeds();
    scratch.kengine("record --model tiny --follow recording --out followed").succeeds();
    assert_eq!(scratch.kengine("compare recording followed").summary()["kl"], 0.0);
    scratch.job("run --prompt sea --max-tokens 1 --probe counter.kprobe").succeeds();
    assert!(!scratch.table("c-counter/counts").is_empty());
}
