//! A probe reaches nothing, and its faults stop the run under its name.

use crate::scratch::Scratch;

const RUN: &str = "run --prompt sea --max-tokens 6 --ignore-eos --probe route-dump --probe test.wasm";

#[test]
fn each_fault_is_named_and_leaves_an_unfinished_but_readable_run() {
    let scratch = Scratch::new();
    for (act, flags, cause) in [
        ("error", "", r"a \u{1b}[31mdeliberate\nerror"),
        ("panic", "", "a deliberate panic"),
        ("exit", "", "it called exit"),
        ("loop", "--probe-timeout 1", "time limit of 1 s for one call (--probe-timeout)"),
        ("sleep", "", "sleep"),
        ("recurse", "", "stack"),
        ("allocate", "--probe-memory-mib 64", "memory limit of 64 MiB (--probe-memory-mib)"),
        ("flood-output", "--probe-output-mib 1", "output limit of 1 MiB (--probe-output-mib)"),
        ("flood-tensors", "--probe-timeout 1", "time limit of 1 s"),
        ("flood-log", "--probe-log-mib 1", "log limit of 1 MiB (--probe-log-mib)"),
        ("flood-stdout", "--probe-log-mib 1", "log limit of 1 MiB"),
        ("hoard-files", "", "outputs open"),
        ("escape", "", "\"../x\" must match"),
        ("same-name", "", "already has an output seen.jsonl"),
        ("nan", "", "wrote NaN at item 0, position 4"),
        ("scale-nan", "", "scaled by NaN"),
        ("wrong-length", "", "no whole number of rows"),
        ("wrong-row", "", "there are only"),
        ("write-under-read", "", "read subscription"),
        ("keep-handle", "", "used a handle after the call that lent it"),
        ("exclude-all", "", "leaves 2 experts"),
        ("force-all", "", "more experts are forced"),
        ("bad-expert", "", "expert 99 does not exist"),
        ("nan-weight", "", "is NaN"),
        ("short-routing", "", "experts but"),
    ] {
        scratch.job(&format!("{RUN} --set test.act={act} {flags}")).fails(&[
            "probe test",
            "hook of layer 1",
            "item 0, position",
            cause,
        ]);
        let record = scratch.json("out/run.json");
        assert!(record["finished"] == false && record["error"].as_str().unwrap().contains("probe test"), "{act}");
        assert!(!scratch.table("route-dump/routes").is_empty(), "{act}");
    }
}

#[test]
fn a_probe_sees_no_files_network_environment_or_time() {
    let scratch = Scratch::new();
    let log = || {
        scratch.job(&format!("{RUN} --set test.act=tell")).succeeds();
        scratch.text("out/probes.log")
    };
    let first = log();
    assert!(first.contains("sandbox files [false, false] variables 0 arguments 0 socket false"), "{first}");
    assert!(first.contains("clock Ok(0) random "), "{first}");
    assert_eq!(first, log());
}

#[test]
fn a_file_that_is_no_probe_is_refused() {
    let scratch = Scratch::new();
    let probe = scratch.bytes("bare.wasm");
    let mut newer = probe.clone();
    for at in (0..probe.len()).filter(|&at| probe[at..].starts_with(b"@0.1.0")) {
        newer[at + 3] = b'9';
    }
    for (contents, cause) in [
        (&b""[..], "not a WASM component"),
        (b"print('hello')", "not a WASM component"),
        (b"\0asm\x01\0\0\0", "core WASM module"),
        (b"\0asm\x0d\0\x01\0", "no kengine probe"),
        (&probe[..probe.len() / 2], "not a valid WASM component"),
        (&newer, "version 0.9.0 of the probe interface, but this kengine has 0.1.1"),
    ] {
        scratch.write("x.wasm", contents);
        scratch.job("run --probe x.wasm").fails(&["probe x.wasm", cause]);
    }
    scratch.job("run --probe absent.wasm").fails(&["probe absent.wasm", "no such file", "route-dump"]);
}

#[test]
fn compiled_probes_are_cached_and_a_damaged_entry_is_replaced() {
    let scratch = Scratch::new();
    let inspect =
        || scratch.kengine("probe inspect bare.wasm").env("KENGINE_CACHE", scratch.path("cache")).succeeds().stdout;
    let first = inspect();
    let entry = std::fs::read_dir(scratch.path("cache/components")).unwrap().next().unwrap().unwrap().path();
    let (whole, written) = (std::fs::read(&entry).unwrap(), entry.metadata().unwrap().modified().unwrap());
    assert_eq!(inspect(), first);
    assert_eq!(entry.metadata().unwrap().modified().unwrap(), written);
    std::fs::write(&entry, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(inspect(), first);
    assert_eq!(std::fs::read(&entry).unwrap().len(), whole.len());
}
