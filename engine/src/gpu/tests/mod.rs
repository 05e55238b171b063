//! The GPU backend against the CPU backend, bit for bit. It runs on the checking emulator, or with the feature `cuda`
//! on a real GPU.

mod faults;
mod kernels;
mod models;

use std::path::{Path, PathBuf};
use std::process::Command;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::{Gpu, Target};
use crate::cpu::Cpu;
use crate::{Checkpoint, Kernel, Matrix};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Builds the checking emulator, from the kernels in `folder` if there is one.
fn emulator(folder: Option<&Path>) -> Command {
    let beside_tests = std::env::current_exe().unwrap().with_file_name("emulator-checked");
    let program = folder.map_or(beside_tests, |folder| folder.with_file_name("emulator"));
    let mut build = Command::new(repository().join("tests/emulator/build"));
    assert!(build.arg("checked").arg(&program).args(folder).status().unwrap().success(), "the emulator needs g++");
    Command::new(program)
}

fn target() -> Target {
    if cfg!(feature = "cuda") { Target::Cuda(0) } else { Target::Emulator(emulator(None)) }
}

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(&repository().join("tests/fixtures/models").join(name)).unwrap()
}

/// The portable kernel is the reference, since a CPU's own bf16 instructions round differently.
fn portable() -> Kernel {
    Kernel::named("portable").unwrap()
}

fn backends(target: Target, checkpoint: &Checkpoint) -> (Gpu, Cpu) {
    let gpu = Gpu::new(target, &checkpoint.tensors, &checkpoint.architecture, 0, portable()).unwrap();
    (gpu, Cpu::new(checkpoint.tensors.clone(), portable()))
}

/// Returns values from -1 to 1.
fn random_matrix(seed: usize, rows: usize, width: usize) -> Matrix {
    let (mut random, mut matrix) = (ChaCha8Rng::seed_from_u64(seed as u64), Matrix::zeros(rows, width));
    matrix.values_mut().fill_with(|| random.next_u32() as f32 / (1u32 << 31) as f32 - 1.0);
    matrix
}

#[track_caller]
fn assert_same_bits(gpu: &Matrix, cpu: &Matrix, case: &str) {
    assert_eq!((gpu.row_count(), gpu.width()), (cpu.row_count(), cpu.width()), "{case}");
    for (index, (gpu_value, cpu_value)) in gpu.values().iter().zip(cpu.values()).enumerate() {
        let (row, column) = (index / cpu.width(), index % cpu.width());
        let is_same = gpu_value.to_bits() == cpu_value.to_bits() || (gpu_value.is_nan() && cpu_value.is_nan());
        assert!(is_same, "{case}: at row {row}, column {column} the GPU has {gpu_value:e} and the CPU {cpu_value:e}");
    }
}
