//! Builds Python probes against this kengine's own SDK and WIT. A scaffold's copies are only for editors.
//!
//! A folder is built whole by componentize-py. A single file is attached to an interpreter that is built only once.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kengine_base::{Reporter, cache_folder, sha256};
use kengine_host::{attach_script, read_limited};
use kengine_store::{files_under, write_atomically};
use regex::bytes::Regex;
use serde_json::{Value as Json, json};

use crate::bundle::MAX_MIB;
use crate::scaffold::{Language, PYTHON_SDK, WIT, folder_name, probe_name, write_all};
use crate::tool::run;

/// The limit on a file and the modules that it imports, together.
const MAX_SOURCE_MIB: u64 = 64;

/// An import statement, with its indentation. Strings are matched too, so that what is inside one is passed over.
static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?ms-u)""".*?"""|\x27{3}.*?\x27{3}|"(?:\\.|[^"\n\\])*"|\x27(?:\\.|[^\x27\n\\])*\x27|#[^\n]*|(?:\A\xef\xbb\xbf|^|(?<indent>[;:]))(?<spaces>[ \t]*)(?:from[ \t]+(?<from>\w+)|import[ \t]+(?<list>(?:\\\r?\n|[^\n;#])+))"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// Lists the top-level modules that a source imports, each with whether it does so unconditionally.
fn imports(source: &[u8]) -> Vec<(String, bool)> {
    let mut modules = Vec::new();
    for found in IMPORT.captures_iter(source) {
        let Some(names) = found.name("from").or(found.name("list")) else { continue };
        let is_certain = found.name("indent").is_none() && found["spaces"].is_empty();
        for name in String::from_utf8_lossy(names.as_bytes()).split(',') {
            let name = name.trim_start_matches(|letter: char| letter == '\\' || letter.is_whitespace());
            let word = name.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next();
            modules.extend(word.filter(|word| !word.is_empty()).map(|word| (word.to_owned(), is_certain)));
        }
    }
    modules
}

/// The interpreter would say as much, but perhaps only after its long build.
fn refuse_numpy(path: &Path) -> Result<()> {
    ensure!(
        !imports(&read_limited(path, MAX_SOURCE_MIB)?).contains(&("numpy".into(), true)),
        "the sandbox has no numpy: use Tensor.sum, dot and add, or run the probe in process with kengine.load"
    );
    Ok(())
}

/// Returns a file's source and that of each module or package beside it that it imports, by relative path.
fn with_neighbours(path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let (folder, mut sources, mut bytes) = (path.with_file_name("."), BTreeMap::new(), 0);
    let mut waiting = Vec::from_iter(path.file_name().map(Into::into));
    while let Some::<std::path::PathBuf>(file) = waiting.pop() {
        let name = file.to_string_lossy().into_owned();
        if sources.contains_key(&name) {
            continue;
        }
        let source = read_limited(&folder.join(file), MAX_SOURCE_MIB)?;
        bytes += source.len() as u64;
        ensure!(bytes <= MAX_SOURCE_MIB << 20, "its modules are larger than the limit of {MAX_SOURCE_MIB} MiB");
        for (module, _) in imports(&source).into_iter().filter(|(module, _)| module != "kengine_probe") {
            let package =
                if folder.join(&module).is_dir() { files_under(&folder, module.as_ref())? } else { Vec::new() };
            waiting.extend(
                package.into_iter().chain([format!("{module}.py").into()]).filter(|file| is_script(&folder.join(file))),
            );
        }
        sources.insert(name, source);
    }
    Ok(sources)
}

pub(crate) fn is_script(path: &Path) -> bool {
    path.is_file() && path.extension().is_some_and(|extension| extension == "py")
}

/// Builds a component whose module `app` exports the probe. `folder` holds further modules.
fn componentize(app: &str, folder: Option<&Path>, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let (own, out) = (scratch.path().join("own"), scratch.path().join("probe.wasm"));
    write_all(&own, &[PYTHON_SDK, &[("_kengine_app.py", app), ("wit/probe.wit", WIT[0].1)]].concat(), str::to_owned)?;
    let mut tool = Command::new("componentize-py");
    tool.current_dir(&own).args(["--wit-path", "wit", "--world", "full", "componentize", "_kengine_app", "-p", "."]);
    tool.args(folder.into_iter().flat_map(|folder| [Path::new("-p"), folder]));
    // componentize-py would bundle an active virtual environment's packages, which the cache key does not cover.
    tool.arg("-o").arg(&out).env_remove("VIRTUAL_ENV");
    run(&mut tool, "pip install 'componentize-py==0.25.*'", reporter)?;
    read_limited(&out, MAX_MIB)
}

pub(crate) fn folder(folder: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let name = Json::from(probe_name(&folder_name(folder)?)?);
    refuse_numpy(&folder.join(Language::Python.source()))?;
    reporter.note("Building with componentize-py");
    let app = format!(
        "import probe\nfrom kengine_probe._glue import exports_of\nglobals().update(exports_of(probe, {name}))\n"
    );
    componentize(&app, Some(folder), reporter)
}

/// Returns the interpreter that loads a script, from the cache if it is there.
fn interpreter(reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let own = [WIT, PYTHON_SDK].concat().into_iter().map(|(_, text)| text).collect::<String>();
    let entry = cache_folder("python").map(|folder| folder.join(sha256(own.as_bytes())));
    // A cache entry is the component's SHA-256 followed by the component.
    if let Some(mut bytes) = entry.as_ref().and_then(|entry| fs::read(entry).ok())
        && bytes.split_at_checked(64).is_some_and(|(digest, wasm)| digest == sha256(wasm).as_bytes())
    {
        return Ok(bytes.split_off(64));
    }
    reporter.note("Building the Python interpreter with componentize-py, which is done only once");
    let wasm =
        componentize("from kengine_probe._script import prepare\nglobals().update(prepare())\n", None, reporter)?;
    if let Some(entry) = entry {
        // The cache only saves time, so a failure to write it is ignored.
        let _ = fs::create_dir_all(entry.with_file_name(""));
        let _ = write_atomically(&entry, &[sha256(&wasm).as_bytes(), &wasm].concat()[..]);
    }
    Ok(wasm)
}

/// Makes a component of a single file, with the modules beside it that it imports.
pub(crate) fn script(path: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let name = probe_name(&path.file_stem().unwrap_or_default().to_string_lossy()).context("rename the file")?;
    refuse_numpy(path)?;
    let files: BTreeMap<_, _> =
        with_neighbours(path)?.into_iter().map(|(file, source)| (file, BASE64_STANDARD.encode(source))).collect();
    let script = json!({"name": name, "main": path.file_name().unwrap_or_default().to_string_lossy(), "files": files});
    Ok(attach_script(&interpreter(reporter)?, script.to_string().as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imports_are_found_however_they_are_spelt() {
        let source = "\u{feff}import a\r\nimport b.c as d, \\\r\n e\n\"\"\"\nimport no\n\"\"\"\n# import no: import no\n\
                      from f.g import (\n  no)\nfrom . import no\nif x == '#': import h\ndef f():\n\timport i; import j\nimportant = 1\n";
        let expected = [("a", true), ("b", true), ("e", true), ("f", true), ("h", false), ("i", false), ("j", false)];
        assert_eq!(imports(source.as_bytes()), expected.map(|(name, is_certain)| (name.to_owned(), is_certain)));
    }
}
