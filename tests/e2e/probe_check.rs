//! `probe check`, and the probes that were built against each released WIT. `tests/toolchains` builds new ones.

use std::collections::BTreeMap;

use serde_json::json;

use crate::fixtures::{self, index, number};
use crate::recordings::pick;
use crate::scratch::Scratch;

#[test]
fn the_built_in_probes_pass() {
    let scratch = Scratch::new();
    for (line, writes) in [
        ("route-dump --set route-dump.whole=true", false),
        ("expert-atlas", false),
        ("expert-stats", false),
        ("top-p", true),
        ("ablate --set ablate.cells=23:31,0:0,1:1,2:2", true),
        ("steer --set steer.force=5:4", true),
    ] {
        let summary = scratch.kengine(&format!("probe check {line}")).summary();
        assert_eq!(
            pick(&summary, "passed writes inert repeats independent_of_batching"),
            json!([true, writes, !writes, true, true]),
            "{line}"
        );
        assert!(number(&summary["microseconds_per_token"]) > 0.0);
    }
    scratch.kengine("probe check test.wasm --set test.act=panic").fails(&["a deliberate panic"]);
}

/// These files are never rebuilt.
#[test]
fn probes_built_for_a_released_interface_still_run() {
    let scratch = Scratch::new();
    for language in ["rust", "c"] {
        let file = fixtures::path(&format!("probes/v0.1.0/{language}-counter.wasm"));
        scratch
            .job("run --prompt sea --max-tokens 4 --probe route-dump")
            .arg("--probe")
            .arg(file.to_str().unwrap())
            .succeeds();
        let cell = |row: &serde_json::Value| (index(&row["layer"]), index(&row["expert"]));
        let mut expected = BTreeMap::new();
        scratch.table("route-dump/routes").iter().for_each(|route| *expected.entry(cell(route)).or_insert(0) += 1);
        let counts = scratch.table(&format!("{language}-counter/counts"));
        assert_eq!(counts.iter().map(|row| (cell(row), index(&row["tokens"]))).collect::<BTreeMap<_, _>>(), expected);
    }
}

#[test]
fn a_scaffold_replaces_nothing_and_a_missing_toolchain_is_named() {
    let scratch = Scratch::new();
    for (language, advice) in [
        ("rust", "rustup target add"),
        ("python", "pip install 'componentize-py"),
        ("js", "npm install"),
        ("c", "pip install 'ziglang"),
    ] {
        scratch.kengine(&format!("probe new {language} --lang {language}")).succeeds();
        assert!(scratch.text(&format!("{language}/README.md")).starts_with(&format!("# {language}\n")));
        scratch
            .kengine(&format!("probe build {language}"))
            .env("PATH", scratch.path("empty"))
            .fails(&["not on the PATH", advice]);
    }
    scratch.kengine("probe new tiny").fails(&["exists already"]);
    scratch.kengine("probe new Bad!").fails(&["must match"]);
    scratch.kengine("probe build tiny").fails(&["needs exactly one of"]);
}

#[test]
fn the_reference_names_every_function_of_the_interface() {
    let read = |name: &str| std::fs::read_to_string(fixtures::path("../..").join(name)).unwrap();
    let (wit, reference) = (read("wit/v0.1.1/probe.wit"), read("docs/interface.md"));
    let functions: Vec<&str> = wit.lines().filter_map(|line| Some(line.split_once(": func(")?.0.trim())).collect();
    assert!(functions.len() > 60);
    functions.iter().for_each(|name| assert!(reference.contains(&format!("`{name}(")), "{name}"));
}
