//! The shape of the source. Cargo keeps the crates in layers, and these tests keep what it cannot see.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn libraries() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = fs::read_dir(root.join("crates")).unwrap().map(|entry| entry.unwrap().path());
    crates.chain(["engine", "host"].map(|name| root.join(name))).map(|folder| folder.join("src")).collect()
}

/// The code of a file, or of all files in a folder, without comments and tests.
fn code_of(path: &Path) -> String {
    if path.file_stem().unwrap() == "tests" {
        return String::new();
    }
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code_of(&entry.unwrap().path())).collect();
    }
    let text =
        if path.extension().is_some_and(|end| end == "rs") { fs::read_to_string(path).unwrap() } else { String::new() };
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).map(|line| format!("{line}\n")).collect()
}

/// For each top-level module, the others that it names, either directly or through what the root exports.
fn imports(source: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let [word, export, path] = [r"\w+", r"(?m)^(?:pub(?:\(crate\))? )?use (\w+)::([^;]+);", r"\bcrate::(\w+|\{[^;]+;)"]
        .map(|pattern| Regex::new(pattern).unwrap());
    let mut code = BTreeMap::<String, String>::new();
    for path in fs::read_dir(source).unwrap().map(|entry| entry.unwrap().path()) {
        *code.entry(path.file_stem().unwrap().to_str().unwrap().into()).or_default() += &code_of(&path);
    }
    let root = code.remove("lib").or_else(|| code.remove("main")).unwrap();
    let mut homes: BTreeMap<&str, &str> = BTreeMap::new();
    for (_, [module, names]) in export.captures_iter(&root).map(|found| found.extract()) {
        homes.extend(word.find_iter(names).map(|name| (name.as_str(), module)));
    }
    homes.extend(code.keys().map(|module| (module.as_str(), module.as_str())));
    let imported = |module: &str, text: &str| {
        let names = path.find_iter(text).flat_map(|found| word.find_iter(found.as_str()));
        let homes = names.filter_map(|name| homes.get(name.as_str()));
        homes.filter(|&&home| home != module && code.contains_key(home)).map(|home| home.to_string()).collect()
    };
    code.iter().map(|(module, text)| (module.clone(), imported(module, text))).collect()
}

#[test]
fn the_modules_of_a_crate_form_no_cycle() {
    for source in libraries().into_iter().chain([Path::new(env!("CARGO_MANIFEST_DIR")).join("src")]) {
        let mut left = imports(&source);
        assert!(!source.ends_with("study/src") || left["score"].contains("session"));
        let is_leaf = |left: &BTreeMap<_, BTreeSet<_>>, module: &String| {
            !left[module].iter().any(|other| left.contains_key(other))
        };
        while let Some(leaf) = left.keys().find(|module| is_leaf(&left, module)).cloned() {
            left.remove(&leaf);
        }
        assert!(left.is_empty(), "{} has a cycle among {left:#?}", source.display());
    }
}

#[test]
fn no_library_names_a_flag_of_the_command_line() {
    let flag = Regex::new(r"[^\w-]--[a-z][a-z-]+").unwrap();
    // The probe kit runs other programs, and passes them their own flags.
    for source in libraries().iter().filter(|source| !source.ends_with("probe-kit/src")) {
        let code = code_of(source);
        let is_foreign = |line: &str| line.contains("--features cuda") || line.contains("`hf download ");
        let named: Vec<&str> = code.lines().filter(|line| flag.is_match(line) && !is_foreign(line)).collect();
        assert!(named.is_empty(), "{}: {named:#?}", source.display());
    }
}
