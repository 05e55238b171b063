//! Recordings made by kengine, and by hand as the manual tells another engine to.

use std::collections::BTreeMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};

use crate::fixtures::{self, Rows};
use crate::scratch::{Launch, Scratch};

/// Of the two prompts of [`Scratch::with_reference`].
pub const PROMPT_LENGTHS: [usize; 2] = [5, 3];
pub const TOKENS: usize = 6;

pub type Tensors = BTreeMap<String, Rows>;

impl Scratch {
    /// With the model recorded in f32 as `ref`.
    pub fn with_reference(model: &str) -> Self {
        let scratch = Self::new();
        scratch.add_model(model);
        scratch.write_lines(
            "in.jsonl",
            &[json!({"input_ids": [5, 9, 20, 31, 47]}), json!({"id": "b", "input_ids": [8, 3, 40]})],
        );
        scratch
            .kengine(&format!("record --model {model} --input in.jsonl --max-tokens {TOKENS} --ignore-eos --out ref"))
            .succeeds();
        scratch
    }

    /// On `tiny` unless `flags` name a model.
    pub fn follow(&self, out: &str, flags: &str) -> Launch {
        let model = if flags.contains("--model") { "" } else { "--model tiny" };
        self.kengine(&format!("record --follow ref {model} {flags} --out {out} --force --format jsonl"))
    }

    pub fn compare(&self, line: &str) -> Launch {
        self.kengine(&format!("compare {line} --out out --force --format jsonl"))
    }

    /// Also checks that the exit status is the verdict's.
    #[track_caller]
    pub fn compared(&self, line: &str, verdict: &str) -> Json {
        let printed = self.compare(line).arg("--json").exits_with(i32::from(verdict != "pass"));
        let summary: Json = serde_json::from_str(&printed.stdout).unwrap();
        assert_eq!(summary["verdict"], verdict);
        summary
    }

    pub fn tensors(&self, folder: &str, part: &str, item: usize) -> Tensors {
        fixtures::read_tensors(&self.path(&format!("{folder}/{part}-dump/pass-{item}.safetensors")))
    }

    pub fn write_tensors(&self, folder: &str, part: &str, item: usize, tensors: &Tensors) {
        let encode = |(name, rows): (&String, &Rows)| {
            let values = rows.iter().flatten();
            let integers = || values.clone().flat_map(|&value| (value as i64).to_le_bytes()).collect();
            let (dtype, shape, bytes): (_, _, Vec<u8>) = match name.rsplit('.').next().unwrap() {
                "positions" => (Dtype::I64, vec![rows[0].len()], integers()),
                "experts" => (Dtype::I64, vec![rows.len(), rows[0].len()], integers()),
                _ => (
                    Dtype::F32,
                    vec![rows.len(), rows[0].len()],
                    values.flat_map(|value| value.to_le_bytes()).collect(),
                ),
            };
            (name.clone(), dtype, shape, bytes)
        };
        let encoded: Vec<_> = tensors.iter().map(encode).collect();
        let views = encoded
            .iter()
            .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        self.write(
            &format!("{folder}/{part}-dump/pass-{item}.safetensors"),
            safetensors::serialize(views, None).unwrap(),
        );
    }

    pub fn edit_stages(&self, folder: &str, item: usize, edit: impl FnOnce(&mut Tensors)) {
        let mut tensors = self.tensors(folder, "stage", item);
        edit(&mut tensors);
        self.write_tensors(folder, "stage", item, &tensors);
    }

    /// One item, whose `tensors` all have a row for each of `positions`.
    pub fn write_recording(&self, folder: &str, line: Json, positions: &[u32], tensors: &[(&str, &[&[f32]])]) {
        let record = json!({"format_version": 1, "job": "record", "finished": true, "precision": "bf16"});
        self.write(&format!("{folder}/run.json"), record.to_string());
        self.write_lines(&format!("{folder}/generations.jsonl"), &[line]);
        let mut all: Tensors = tensors
            .iter()
            .map(|(name, rows)| (name.to_string(), rows.iter().map(|row| row.to_vec()).collect()))
            .collect();
        all.insert("positions".into(), vec![positions.iter().map(|&position| position as f32).collect()]);
        self.write_tensors(folder, "stage", 0, &all);
    }
}

/// The values of these keys, as a list.
pub fn pick(object: &Json, keys: &str) -> Json {
    keys.split(' ').map(|key| object.get(key).unwrap_or_else(|| panic!("{object} has no {key}")).clone()).collect()
}

pub const PLACE: &str = "item position decode_position layer stage";
