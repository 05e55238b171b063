//! `kengine probe new`: a working probe, with all that building it needs besides the toolchain.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_host::check_probe_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Rust,
    Python,
    JavaScript,
    C,
}

pub(crate) type Files = &'static [(&'static str, &'static str)];

macro_rules! embed {
    ($($to:literal = $from:literal),* $(,)?) => { &[$(($to, include_str!(concat!("../../../", $from)))),*] };
    ($to:literal in $from:literal: $($file:literal),*) => {
        &[$((concat!($to, $file), include_str!(concat!("../../../", $from, $file)))),*]
    };
}

pub(crate) const WIT: Files = embed!("wit/deps/kengine-probe/probe.wit" = "wit/v0.1.1/probe.wit");
/// JavaScript spells the version in its imports, so its scaffold keeps the first one, and older sources fit into it.
const FIRST_WIT: Files = embed!("wit/deps/kengine-probe/probe.wit" = "wit/v0.1.0/probe.wit");
pub(crate) const PYTHON_SDK: Files = embed!("kengine_probe/" in "python/kengine_probe/":
    "__init__.py", "_glue.py", "_guards.py", "_handles.py", "_options.py", "_outputs.py", "_probe.py", "_script.py", "_vector.py", "_wit.py", "model.py", "py.typed");
const RUST_SDK: Files =
    embed!("sdk/src/" in "probes/sdk/src/": "glue.rs", "lib.rs", "manifest.rs", "model.rs", "options.rs", "table.rs");
const COMMON: Files = embed!("README.md" = "probes/templates/README.md", "probe.toml" = "probes/templates/probe.toml");
const WORLD: Files = embed!("wit/world.wit" = "probes/templates/world.wit");
const RUST: Files = embed!(
    "src/lib.rs" = "probes/templates/lib.rs",
    "Cargo.toml" = "probes/templates/probe.cargo.toml",
    "sdk/Cargo.toml" = "probes/templates/sdk.cargo.toml",
);
const PYTHON: Files = embed!("probe.py" = "probes/templates/probe.py");
const JAVASCRIPT: Files = embed!("probe.js" = "probes/templates/probe.js");
const C: Files = embed!("probe.c" = "probes/templates/probe.c");

impl Language {
    pub(crate) const ALL: [Self; 4] = [Self::Rust, Self::Python, Self::JavaScript, Self::C];

    fn files(self) -> [Files; 2] {
        match self {
            Self::Rust => [RUST, RUST_SDK],
            Self::Python => [PYTHON, PYTHON_SDK],
            Self::JavaScript => [JAVASCRIPT, WORLD],
            Self::C => [C, WORLD],
        }
    }

    /// The file that the author edits.
    pub fn source(self) -> &'static str {
        self.files()[0][0].0
    }
}

pub(crate) fn write_all(folder: &Path, files: &[(&str, &str)], edit: impl Fn(&str) -> String) -> Result<()> {
    for (path, text) in files.iter().map(|(path, text)| (folder.join(path), text)) {
        (fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, edit(text))))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Derives a probe's name from a file's name, which may have capitals, spaces and dots that a probe's name may not.
pub(crate) fn probe_name(stem: &str) -> Result<String> {
    let name = stem.to_lowercase().replace([' ', '.'], "-");
    check_probe_name(&name).map(|()| name)
}

pub fn scaffold(folder: &Path, language: Language) -> Result<()> {
    let name = folder_name(folder)?;
    check_probe_name(&name)?;
    let is_free = !folder.exists() || fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "{} exists already, and is not an empty folder", folder.display());
    let wit = if matches!(language, Language::JavaScript) { FIRST_WIT } else { WIT };
    let files =
        [&language.files().concat()[..], COMMON, wit, &[(".gitignore", "*.wasm\n/build\n/target\n__pycache__\n")]]
            .concat();
    write_all(folder, &files, |text| {
        let text = if wit == WIT { text.replace("@0.1.0", "@0.1.1") } else { text.to_owned() };
        text.replace("`SOURCE`", &format!("`{}`", language.source()))
            .replace("../../wit/v0.1.1", "../wit/deps/kengine-probe")
            .replace("probe-name", &name)
    })
}

pub(crate) fn folder_name(folder: &Path) -> Result<String> {
    let whole =
        if folder.file_name().is_some() { folder.to_owned() } else { folder.canonicalize().unwrap_or_default() };
    Ok(whole
        .file_name()
        .and_then(|name| name.to_str())
        .with_context(|| format!("{} has no name", folder.display()))?
        .into())
}
