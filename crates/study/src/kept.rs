//! What a run folder keeps so that it can be run again: the input, the probes, and the files that their options name.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::sha256;
use kengine_corpus::Corpus;
use kengine_host::{OptionKind, Probe, Runtime, Source, check_probe_name, read_limited};
use kengine_probe_kit::{Found, Preset};
use kengine_store::names::{INPUTS_FOLDER, ITEMS_FILE, RECORD_FILE, RECORDING_ENTRIES};
use kengine_store::{ProbeRecord, RunFolder, StoredRun, files_under};
use serde_json::Value as Json;

/// The size limit on a file that a probe's option names.
pub(crate) const MAX_FILE_MIB: u64 = 1024;

pub(crate) fn keep(folder: &RunFolder, corpus: &Corpus, probes: &[Probe]) -> Result<()> {
    let kept = folder.path().join(INPUTS_FOLDER);
    let write = || {
        fs::create_dir(&kept)?;
        corpus.original.copy_to(&mut File::create_new(kept.join(ITEMS_FILE))?)?;
        for probe in probes {
            let path = |ending: &str| kept.join(format!("{}.{ending}", probe.name()));
            if probe.file.is_some() && !probe.is_in_process() {
                fs::write(path("wasm"), &probe.wasm)?;
            }
            probe.files().try_for_each(|(key, bytes)| fs::write(path(&format!("{key}.option")), bytes))?;
            for (key, recording) in &probe.recording_paths {
                keep_recording(recording, &path(&format!("{key}.option")))?;
            }
        }
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", kept.display()))
}

/// Copies a recording into the run folder. A folder's tensor files are large and never edited in place, so they are
/// hard-linked where that is possible.
fn keep_recording(from: &Path, to: &Path) -> Result<()> {
    let folder = if from.ends_with(RECORD_FILE) { &from.with_file_name(".") } else { from };
    if !folder.is_dir() {
        return Ok(fs::copy(from, to).map(drop)?);
    }
    for part in RECORDING_ENTRIES {
        for path in files_under(folder, Path::new(part))? {
            let (from, to) = (folder.join(&path).canonicalize()?, to.join(&path));
            let is_tensors = path.extension().is_some_and(|extension| extension == "safetensors");
            fs::create_dir_all(to.with_file_name(""))?;
            if path == Path::new(part) || (is_tensors && fs::hard_link(&from, &to).is_err()) {
                fs::copy(from, to)?;
            }
        }
    }
    Ok(())
}

fn read_checked(path: &Path, digest: Option<&str>) -> Result<Vec<u8>> {
    let bytes = read_limited(path, MAX_FILE_MIB)?;
    ensure!(Some(&sha256(&bytes)[..]) == digest, "{} has changed since the run", path.display());
    Ok(bytes)
}

/// Loads the probes that a run folder keeps. The folder is untrusted, so no path is taken from its record: every file
/// lies at a fixed place in the folder.
pub(crate) fn kept_probes(folder: &Path, runtime: &Runtime) -> Result<Vec<Found>> {
    let load = |ProbeRecord { name, declared_name, file, sha256, options, .. }| {
        check_probe_name(&name)?;
        let path = |ending: &str| folder.join(INPUTS_FOLDER).join(format!("{name}.{ending}"));
        let source = match file {
            Some(_) => Source { file, wasm: read_checked(&path("wasm"), Some(&sha256))?.into() },
            None => Source::built_in(&declared_name).with_context(|| format!("{declared_name} is not built in"))?,
        };
        let probe = Probe::load(runtime, source, Some(&name)).with_context(|| format!("probe {name}"))?;
        let preset = |(key, value): (String, Json)| {
            let (kind, path) = (probe.manifest().option(&key)?.kind, path(&format!("{key}.option")));
            let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
            let preset = match kind {
                OptionKind::File => Preset::File(text(&value["file"]), read_checked(&path, value["sha256"].as_str())?),
                OptionKind::Recording => Preset::Recording(text(&value), path),
                _ => Preset::Value(value),
            };
            Ok((key, preset))
        };
        let presets = options.into_iter().filter(|(_, value)| !value.is_null()).map(preset).collect::<Result<_>>()?;
        Ok(Found { probe, presets })
    };
    StoredRun::open(folder)?.record.probes.into_iter().map(load).collect()
}
