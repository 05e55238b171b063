//! With the feature `cuda`, compiles the kernels to PTX. The default build needs no CUDA toolkit.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

const KERNELS: &str = "src/gpu/kernels";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let (Some(_), Some(out)) = (var_os("CARGO_FEATURE_CUDA"), var_os("OUT_DIR").map(PathBuf::from)) else { return };
    println!("cargo::rerun-if-changed={KERNELS}");
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["--options-file", &format!("{KERNELS}/nvcc-options"), "--ptx", "--gpu-architecture=compute_80"]);
    match nvcc.arg(format!("{KERNELS}/kernels.cu")).arg("-o").arg(out.join("kernels.ptx")).status() {
        Ok(status) if status.success() => {}
        Ok(status) => println!("cargo::error=nvcc could not compile the kernels: {status}"),
        Err(error) => println!("cargo::error=the feature cuda needs nvcc on the path: {error}"),
    }
}
