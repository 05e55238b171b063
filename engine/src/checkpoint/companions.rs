//! The files that belong to a checkpoint beside its config and its weights. They go with any copy of it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value as Json;

use crate::formats::{CONFIG_FILE, Config, GENERATION_FILE, QUANTISATION_FILE, read_text};
use crate::text::{TEXT_FILES, TIKTOKEN_FILE, TOKENIZER_CONFIG_FILE};

const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// The usual names of the files that only some checkpoints have. On the hub, which is not listed, only these are looked for.
const USUAL: [&str; 17] = [
    QUANTISATION_FILE,
    "chat_template.json",
    "merges.txt",
    "tekken.json",
    TIKTOKEN_FILE,
    "tokenizer.model",
    "vocab.json",
    "LICENSE",
    "LICENSE-CODE",
    "LICENSE-MODEL",
    "LICENSE.md",
    "LICENSE.txt",
    "NOTICE",
    "NOTICE.txt",
    "USAGE_POLICY",
    "USE_POLICY.md",
    "USE_POLICY.txt",
];

/// The names of a licence's and a tokenizer's files.
static NAMES: LazyLock<Regex> = LazyLock::new(|| {
    let licence = r"licen[cs]e|notice|^copying|^us(ag)?e_policy";
    let tokenizer = r"^(tokenizer|vocab|merges|spiece|sentencepiece).*\.(json|txt|model|model\.v\d+)$|\.tiktoken$";
    Regex::new(&format!("(?i){licence}|{tokenizer}")).expect("the pattern is valid")
});

/// The imports that transformers follows from one file of a checkpoint's code to the next.
static RELATIVE_IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^\s*(?:from\s+\.\s+import\s+|from\s+\.|import\s+\.)([\w.]*\w)").expect("the pattern is valid")
});

/// Names the files in `folder` that belong to its checkpoint, and those that may be missing from it. A file that is
/// added to the folder can name further ones.
pub fn companion_files(folder: &Path) -> BTreeSet<String> {
    let listed = |below: &'static str| {
        let entries = folder.join(below).read_dir().into_iter().flatten().flatten();
        entries.filter_map(move |entry| Some(format!("{below}{}", entry.file_name().to_str()?)))
    };
    let fixed = [GENERATION_FILE].into_iter().chain(TEXT_FILES).chain(PROCESSOR_FILES).chain(USUAL).map(str::to_owned);
    let found = listed("").filter(|name| NAMES.is_match(name) && folder.join(name).is_file());
    fixed.chain(found).chain(listed("additional_chat_templates/")).chain(code(folder)).collect()
}

/// The Python files that `auto_map` names, and those that they import.
fn code(folder: &Path) -> BTreeSet<String> {
    let names = [CONFIG_FILE, TOKENIZER_CONFIG_FILE].into_iter().chain(PROCESSOR_FILES);
    let configs: Vec<Config> = names.filter_map(|name| Config::read(&folder.join(name)).ok().flatten()).collect();
    let texts: Vec<Config> = configs.iter().filter_map(|config| config.language_model().ok()).collect();
    let classes = configs.iter().chain(&texts).filter_map(|config| config.value("auto_map")).flat_map(strings);
    // A class of another repository is written `OWNER/NAME--MODULE.CLASS`, and has no file here.
    let modules = classes.filter_map(|class| Some(class.rsplit_once('.')?.0)).filter(|module| !module.contains('/'));
    let (mut waiting, mut files): (Vec<String>, _) = (modules.map(str::to_owned).collect(), BTreeSet::new());
    while let Some(module) = waiting.pop() {
        let file = format!("{}.py", module.replace('.', "/"));
        let is_plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if module.split('.').all(is_plain) && files.insert(file.clone()) {
            let source = read_text(&folder.join(file)).ok().flatten().unwrap_or_default();
            waiting.extend(RELATIVE_IMPORT.captures_iter(&source).map(|found| found[1].to_owned()));
        }
    }
    files
}

fn strings(value: &Json) -> Vec<&str> {
    match value {
        Json::Array(elements) => elements.iter().flat_map(strings).collect(),
        Json::Object(fields) => fields.values().flat_map(strings).collect(),
        other => other.as_str().into_iter().collect(),
    }
}
