use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value as Json, json};

use crate::fixtures::list;
use crate::recordings::pick;
use crate::scratch::{SAVE_LOGITS, Scratch};

type Files = Vec<(String, Vec<u8>)>;

const RUN: &str = "run --prompt sea --max-tokens 2";

/// With `x.kprobe`, of a preset `steer` and the tests' probe.
pub fn with_bundle() -> Scratch {
    let scratch = Scratch::new();
    let presets = "\u{feff}built_in = 'steer'\r\nname = 'calm'\r\n[options]\r\nvector = 'data/v/calm.txt'\r\nlayers = [1]\r\nscale = 2\r\n";
    scratch.write("calm/probe.toml", presets);
    scratch.write("calm/data/v/calm.txt", "0.25 ".repeat(36));
    scratch.write("calm/README.md", "Calms.\n\u{1b}[2J");
    scratch.write("calm/LICENSE", "MIT");
    scratch.write("calm/notes.txt", "private");
    scratch.write("mine/mine.wasm", scratch.bytes("bare.wasm"));
    scratch.kengine("probe pack calm mine --out x.kprobe").succeeds();
    scratch
}

fn unpack(bytes: &[u8]) -> Files {
    let mut archive = tar::Archive::new(GzDecoder::new(bytes));
    let read = |entry: std::io::Result<tar::Entry<_>>| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    archive.entries().unwrap().map(read).collect()
}

/// It checks nothing. `edit` changes the last header.
fn pack(files: &Files, edit: fn(&mut tar::Header)) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    for (index, (path, bytes)) in files.iter().enumerate() {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(bytes.len() as u64);
        if index + 1 == files.len() {
            edit(&mut header);
        }
        header.set_cksum();
        packed
            .write_all(&[header.as_bytes(), &bytes[..], &vec![0; bytes.len().wrapping_neg() % 512]].concat())
            .unwrap();
    }
    packed.write_all(&[0; 1024]).unwrap();
    packed.finish().unwrap()
}

#[test]
fn a_bundle_runs_its_probes_with_their_presets() {
    let scratch = with_bundle();
    let logits = |flags: &str| {
        scratch.job(&format!("{RUN} {flags} {SAVE_LOGITS}")).succeeds();
        scratch.logits(0)
    };
    let by_hand = "--probe steer --set steer.vector=calm/data/v/calm.txt --set steer.layers=1";
    let expected = [logits(&format!("{by_hand} --set steer.scale=2")), logits(by_hand)];
    assert_ne!(expected[0], expected[1]);
    std::fs::remove_dir_all(scratch.path("calm")).unwrap();
    assert_eq!([logits("--probe x.kprobe"), logits("--probe x.kprobe --set calm.scale=1")], expected);
    assert!(scratch.text("out/probes.log").contains("[bare]"));

    let shown = scratch.kengine("probe inspect x.kprobe").succeeds().stdout;
    assert!(
        shown.starts_with("calm\n  can read:") && shown.contains("can rewrite: router logits, all activations\nbare\n"),
        "{shown}"
    );
    assert!(shown.contains("| Calms.") && !shown.contains('\u{1b}'));
    let summary = scratch.kengine("probe inspect x.kprobe").summary();
    assert_eq!(pick(list(&summary["probes"][0]["options"]).last().unwrap(), "name preset"), json!(["scale", 2.0]));
    scratch.job("run --probe a=x.kprobe").fails(&["cannot take an alias"]);
}

#[test]
fn packing_is_reproducible_and_takes_only_what_belongs() {
    let (first, second) = (with_bundle(), with_bundle());
    let file = std::fs::File::open(second.path("calm/LICENSE")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    second.kengine("probe pack calm/ ./mine --out x.kprobe").succeeds();
    assert!(first.bytes("x.kprobe") == second.bytes("x.kprobe"));
    let paths: Vec<String> = unpack(&first.bytes("x.kprobe")).into_iter().map(|(path, _)| path).collect();
    assert_eq!(
        paths,
        ["bundle.json", "bare/bare.wasm", "calm/LICENSE", "calm/README.md", "calm/calm.wasm", "calm/data/v/calm.txt"]
    );

    first.kengine("probe pack mine --out bare.wasm").fails(&["is no bundle"]);
    first.kengine("probe pack mine mine --out y.kprobe").fails(&["two probes are named bare"]);
    for (settings, message) in [
        ("\n[opitons]", "line 2: unknown field `opitons`"),
        ("[options]\nscael = 1", "unknown option \"scael\""),
        ("[options]\nscale = 'x'", "not a finite number"),
        ("[options]\nvector = 'notes.txt'", "only a file under data/"),
        ("[options]\nvector = 'data/../notes.txt'", "leaves the bundle"),
    ] {
        first.write(
            "calm/probe.toml",
            format!("built_in = 'steer'{}{settings}", if settings.starts_with('\n') { "" } else { "\n" }),
        );
        first.kengine("probe pack calm --out y.kprobe").fails(&[message]);
    }
    std::os::unix::fs::symlink("../notes.txt", first.path("calm/data/link")).unwrap();
    first.kengine("probe pack calm --out y.kprobe").fails(&["data/link is a link"]);
    assert!(!first.path("y.kprobe").exists());
}

#[test]
fn a_bad_bundle_is_refused() {
    let scratch = with_bundle();
    let (whole, files) = (scratch.bytes("x.kprobe"), unpack(&scratch.bytes("x.kprobe")));
    let edited = |edit: &dyn Fn(&mut Files)| {
        let mut files = files.clone();
        edit(&mut files);
        pack(&files, |_| ())
    };
    let with_index = |edit: fn(&mut Json)| {
        edited(&|files| {
            let mut index = serde_json::from_slice(&files[0].1).unwrap();
            edit(&mut index);
            files[0].1 = index.to_string().into();
        })
    };
    scratch.write("y.kprobe", edited(&|_| ()));
    scratch.job(&format!("{RUN} --probe y.kprobe")).succeeds();
    for (bytes, message) in [
        (whole[..whole.len() - 1].to_vec(), "damaged"),
        (Vec::new(), "no bundle"),
        (edited(&|files| files[5].1[0] = b'9'), "calm.txt does not match"),
        (edited(&|files| drop(files.pop())), "calm.txt does not match"),
        (edited(&|files| files.push(("calm/more".into(), vec![1]))), "calm/more does not match"),
        (edited(&|files| files.push(files[2].clone())), "twice"),
        (edited(&|files| files.push(("../x".into(), vec![1]))), "leaves the bundle"),
        (edited(&|files| files.push(("/x".into(), vec![1]))), "leaves the bundle"),
        (pack(&files, |header| header.set_entry_type(tar::EntryType::Symlink)), "not a plain file"),
        (pack(&files, |header| header.set_size(1 << 30)), "limit of 1024 MiB"),
        (with_index(|index| index["extra"] = json!(1)), "unknown field `extra`"),
        (with_index(|index| index["probes"][0]["extra"] = json!(1)), "unknown field `extra`"),
        (with_index(|index| index["format_version"] = json!(2)), "format version 2"),
        (with_index(|index| index["probes"][0]["name"] = json!("../x")), "must match"),
        (
            with_index(|index| index["probes"][0]["options"]["vector"] = json!("calm/data/v/calm.txt")),
            "only a file under data/",
        ),
        (with_index(|index| index["probes"][0]["options"]["vector"] = json!("data/other")), "has no file"),
    ] {
        scratch.write("y.kprobe", bytes);
        scratch.job(&format!("{RUN} --probe y.kprobe")).fails(&["probe y.kprobe", message]);
    }
}
