//! A compiled probe with the user's options for it. It has not met a model yet.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::SET;
use kengine_base::{Classify, ErrorKind, sha256};
use serde_json::{Map, Value as Json, json};
use wasmtime::component::InstancePre;

use crate::in_process::InProcess;
use crate::manifest::check_probe_name;
use crate::settings::Settings;
use crate::state::State;
use crate::{Limits, Manifest, Pass, PassOption, RecordingOpener, Runtime, Source, Value};
use crate::{sandbox, script};

pub(crate) enum Code {
    Component(InstancePre<State>),
    InProcess(Arc<dyn InProcess>),
}

pub struct Probe {
    /// The path as the user gave it, or `None` for a built-in probe.
    pub file: Option<String>,
    pub sha256: String,
    pub wasm: Cow<'static, [u8]>,
    /// By option.
    pub recording_paths: BTreeMap<String, PathBuf>,
    pub(crate) code: Code,
    pub(crate) limits: Limits,
    pub(crate) settings: Settings,
}

impl Probe {
    pub fn load(runtime: &Runtime, source: Source, alias: Option<&str>) -> Result<Self> {
        alias.map_or(Ok(()), check_probe_name)?;
        let sha256 = sha256(&source.wasm);
        let (component, script) = match script::detach(&source.wasm) {
            Some((interpreter, script)) => (runtime.compile(interpreter, &kengine_base::sha256(interpreter)), script),
            None => (runtime.compile(&source.wasm, &sha256), &[][..]),
        };
        let component = component.classify(ErrorKind::Probe)?;
        let settings = Settings { stdin: script.to_vec().into(), ..Settings::default() };
        let manifest = sandbox::describe(&component, runtime.limits, settings.clone())?;
        let settings = Settings { name: alias.unwrap_or(&manifest.name).to_owned(), manifest, ..settings };
        Ok(Self {
            file: source.file,
            sha256,
            wasm: source.wasm,
            recording_paths: BTreeMap::new(),
            code: Code::Component(component),
            limits: runtime.limits,
            settings,
        })
    }

    /// Wraps a probe that has no sandbox and no limits. `origin` stands in its record where a file's name would.
    pub fn in_process(code: Arc<dyn InProcess>, origin: &str) -> Result<Self> {
        let manifest = Manifest::check(code.describe()?).context("its manifest is wrong")?;
        Ok(Self {
            file: Some(origin.into()),
            sha256: String::new(),
            wasm: Cow::default(),
            recording_paths: BTreeMap::new(),
            code: Code::InProcess(code),
            limits: Limits::LIFTED,
            settings: Settings { name: manifest.name.clone(), manifest, ..Settings::default() },
        })
    }

    pub fn is_in_process(&self) -> bool {
        matches!(self.code, Code::InProcess(_))
    }

    /// Loads one of kengine's own probes, and never a file, whatever lies in the working folder.
    pub fn built_in(runtime: &Runtime, name: &str) -> Result<Self> {
        Self::load(runtime, Source::built_in(name).with_context(|| format!("{name} is not built in"))?, None)
    }

    /// The name that the probe has in this run.
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn manifest(&self) -> &Manifest {
        &self.settings.manifest
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.settings.values.contains_key(key)
    }

    /// Sets an option for the whole run, from JSON of its kind or from its text on the command line.
    pub fn set_json(&mut self, key: &str, json: &Json) -> Result<()> {
        let value = self.manifest().option(key)?.read_json(json)?;
        ensure!(!matches!(value, Value::File(_)), "the option takes a file");
        self.insert(key, value)
    }

    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        self.set_json(key, &text.into())
    }

    /// For an option of the kind `file`.
    pub fn set_file(&mut self, key: &str, name: &Path, bytes: Vec<u8>) -> Result<()> {
        self.insert_name(key, name)?;
        self.settings.files.insert(key.to_owned(), Arc::new(bytes));
        Ok(())
    }

    /// For an option of the kind `recording`, which `opener` reads from `path`.
    pub fn set_recording(&mut self, key: &str, name: &Path, path: &Path, opener: RecordingOpener) -> Result<()> {
        self.insert_name(key, name)?;
        self.settings.recordings.insert(key.to_owned(), opener);
        self.recording_paths.insert(key.to_owned(), path.to_owned());
        Ok(())
    }

    /// The folder could tell a stranger's probe who the user is.
    fn insert_name(&mut self, key: &str, path: &Path) -> Result<()> {
        self.insert(key, Value::File(path.file_name().unwrap_or_default().to_string_lossy().into_owned()))
    }

    fn insert(&mut self, key: &str, value: Value) -> Result<()> {
        ensure!(self.settings.values.insert(key.to_owned(), value).is_none(), "the option is set twice");
        Ok(())
    }

    /// The contents of its `file` options.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.settings.files.iter().map(|(key, bytes)| (key.as_str(), &bytes[..]))
    }

    /// Tells the probe, before it starts, that some pass will set this option.
    pub fn let_vary(&mut self, key: &str) {
        self.settings.varying.insert(key.to_owned());
    }

    /// Checks a value that an item gives for an option.
    pub fn pass_option(&self, key: &str, json: &Json) -> Result<PassOption> {
        let (probe, spec) = (self.name().to_owned(), self.manifest().option(key)?);
        ensure!(spec.per_pass, "the option cannot differ between items: use {SET} {probe}.{key}=VALUE");
        Ok(PassOption { probe, key: key.to_owned(), value: spec.read_json(json)? })
    }

    /// Fails if a required option has no value in this pass.
    pub fn check_required(&self, pass: &Pass) -> Result<()> {
        self.settings.check_required(Some(pass))
    }

    /// Every option's value for the run. A file is given by its name and digest.
    pub fn options_json(&self) -> Result<Map<String, Json>> {
        let describe = |key: &String| {
            let value = self.settings.value(key, None)?.map_or(Json::Null, Value::to_json);
            let with_digest = |bytes: &Arc<Vec<u8>>| json!({"file": value, "sha256": sha256(bytes)});
            Ok((key.clone(), self.settings.files.get(key).map(with_digest).unwrap_or(value)))
        };
        self.manifest().options.iter().map(|option| describe(&option.name)).collect()
    }
}
