//! The committed checkpoints and expected values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value as Json;

pub type Rows = Vec<Vec<f32>>;

/// Room for f32 rounding in the tiny models. Each edit that is tested moves a logit by over 0.01.
pub const TOLERANCE: f64 = 2e-4;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn facts(name: &str) -> Json {
    serde_json::from_slice(&std::fs::read(path(&format!("expected/{name}.json"))).unwrap()).unwrap()
}

pub fn tensors(name: &str) -> BTreeMap<String, Rows> {
    read_tensors(&path(&format!("expected/{name}.safetensors")))
}

/// A tensor of integers comes as one row.
pub fn read_tensors(path: &Path) -> BTreeMap<String, Rows> {
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let rows = |(name, view): (&str, safetensors::tensor::TensorView)| {
        let values: Vec<f32> = match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::I64 => view.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect(),
            other => panic!("{name} is {other:?}"),
        };
        (name.to_owned(), values.chunks(*view.shape().last().unwrap()).map(<[f32]>::to_vec).collect())
    };
    file.iter().map(rows).collect()
}

pub fn number(value: &Json) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

pub fn index(value: &Json) -> usize {
    number(value) as usize
}

pub fn list(value: &Json) -> &[Json] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

pub fn floats(value: &Json) -> Vec<f32> {
    list(value).iter().map(|value| number(value) as f32).collect()
}

#[track_caller]
pub fn assert_near(got: f64, expected: f64, tolerance: f64, case: &str) {
    assert!((got - expected).abs() <= tolerance, "{case}: got {got}, expected {expected}");
}

#[track_caller]
pub fn assert_rows_near(got: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    let shape = |rows: &[Vec<f32>]| rows.iter().map(Vec::len).collect::<Vec<_>>();
    assert!(!expected.is_empty() && shape(got) == shape(expected), "{case}: {:?}, {:?}", shape(got), shape(expected));
    for (&got, &expected) in got.iter().flatten().zip(expected.iter().flatten()) {
        assert_near(got.into(), expected.into(), TOLERANCE, case);
    }
}
