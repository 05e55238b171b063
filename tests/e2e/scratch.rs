//! A fresh working folder in which to launch kengine.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value as Json;
use tempfile::TempDir;

use crate::fixtures::{self, Rows};

/// Goes last on a command line, so that it sees the edits of other probes.
pub const SAVE_LOGITS: &str = "--probe logits=stage-dump --set logits.stages=logits --set logits.whole=true";

thread_local! {
    /// Whether this test's commands run on [`gpu_device`].
    pub static ON_GPU: Cell<bool> = const { Cell::new(false) };
}

/// With the feature `cuda` the tests need a GPU. Without it, an emulator runs the kernels while [`ON_GPU`] is set.
pub fn gpu_device() -> &'static str {
    if cfg!(feature = "cuda") { "cuda" } else { "candle-cpu" }
}

static EMULATOR: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator-fast");
    let mut build = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator/build"));
    assert!(build.arg("fast").arg(&program).status().unwrap().success(), "the emulator needs g++");
    program
});

/// It starts with the tiny checkpoint as `tiny`, and the tests' probes as `test.wasm` and `bare.wasm`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.add_model("tiny");
        for probe in ["test", "bare"] {
            fs::copy(fixtures::path(&format!("probes/{probe}-probe.wasm")), scratch.path(&format!("{probe}.wasm")))
                .unwrap();
        }
        scratch
    }

    pub fn add_model(&self, name: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
        for entry in fs::read_dir(fixtures::path("models").join(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), self.path(name).join(entry.file_name())).unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_lines(&self, name: &str, lines: &[Json]) {
        self.write(name, lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Json)) {
        let mut json = self.json(name);
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Multiplies the first `rows` of a bf16 tensor of a model by a power of two.
    pub fn scale_rows(&self, model: &str, tensor: &str, rows: usize, factor: f32) {
        let file = format!("{model}/model.safetensors");
        let mut weights = self.bytes(&file);
        let (header, metadata) = safetensors::SafeTensors::read_metadata(&weights).unwrap();
        let info = metadata.info(tensor).unwrap();
        let values = weights[8 + header..][info.data_offsets.0..info.data_offsets.1].as_chunks_mut::<2>().0;
        for bf16 in values.chunks_mut(*info.shape.last().unwrap()).take(rows).flatten() {
            let scaled = f32::from_le_bytes([0, 0, bf16[0], bf16[1]]) * factor;
            bf16.copy_from_slice(&scaled.to_le_bytes()[2..]);
        }
        self.write(&file, weights);
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Json {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Json> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A table of the last [`Scratch::job`].
    pub fn table(&self, name: &str) -> Vec<Json> {
        self.lines(&format!("out/{name}.jsonl"))
    }

    /// What [`SAVE_LOGITS`] saved in the last [`Scratch::job`].
    pub fn logits(&self, pass: usize) -> Rows {
        fixtures::read_tensors(&self.path(&format!("out/logits/pass-{pass}.safetensors"))).remove("logits").unwrap()
    }

    /// With the user's own hub settings. `line` is split at spaces.
    pub fn online(&self, line: &str) -> Launch {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kengine"));
        command.args(line.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command.env("KENGINE_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        if ON_GPU.get() {
            command.env("KENGINE_GPU_EMULATOR", &*EMULATOR);
            if !line.contains("--device") {
                command.args(["--device", gpu_device()]);
            }
        }
        Launch(command)
    }

    /// It cannot reach a hub, and has none of the user's settings.
    pub fn kengine(&self, line: &str) -> Launch {
        let mut launch = self.online(line);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_", "ABLATE_", "SNAP", "ROUTE_TRACE", "_PROXY", "KENGINE_KERNEL"]
                .iter()
                .any(|part| text.contains(part))
            {
                launch.0.env_remove(name);
            }
        }
        launch.env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1")
    }

    /// On `tiny` unless the line names a model, with JSON Lines tables in `out`.
    pub fn job(&self, line: &str) -> Launch {
        let model = if line.contains("--model") { "" } else { "--model tiny" };
        self.kengine(&format!("{line} {model} --out out --force --format jsonl"))
    }
}

pub fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.symlink_metadata().unwrap().is_dir() {
            files.extend(files_under(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap_or_default());
        }
    }
    files
}

pub struct Launch(pub Command);

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Launch {
    pub fn arg(mut self, argument: &str) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    #[track_caller]
    pub fn exits_with(mut self, code: i32) -> Printed {
        let output = self.0.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(code), "{:?}\nstdout: {stdout}\nstderr: {stderr}", self.0);
        let is_raw = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
        assert!(!stderr.contains(is_raw), "a control code reached the terminal: {stderr:?}");
        Printed { stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(self) -> Printed {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn summary(self) -> Json {
        serde_json::from_str(&self.arg("--json").succeeds().stdout).unwrap()
    }

    /// Exit 2, with a last line that is the whole error and holds each of `parts`.
    #[track_caller]
    pub fn fails(self, parts: &[&str]) -> Printed {
        let command = format!("{:?}", self.0);
        let printed = self.exits_with(2);
        let line = printed.stderr.lines().last().unwrap_or_default();
        assert!(
            line.starts_with("error: ") && parts.iter().all(|part| line.contains(part)),
            "{command}\n{parts:?}\n{line}"
        );
        printed
    }
}
