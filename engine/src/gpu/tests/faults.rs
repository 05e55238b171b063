//! The emulator catches faults that are planted in a copy of the kernels.

use std::fs;

use super::{Target, backends, emulator, open, random_matrix, repository};
use crate::Precision;
use crate::backend::Backend;

/// Returns the error of a product whose source has `sound` replaced by `faulty`.
fn error_with(sound: &str, faulty: &str) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("kernels");
    fs::create_dir(&folder).unwrap();
    for file in fs::read_dir(repository().join("engine/src/gpu/kernels")).unwrap().flatten() {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    let source = fs::read_to_string(folder.join("products.cuh")).unwrap();
    assert!(source.contains(sound));
    fs::write(folder.join("products.cuh"), source.replacen(sound, faulty, 1)).unwrap();
    fs::write(folder.join("kernels.cu"), "#include \"products.cuh\"\n").unwrap();

    let checkpoint = open("tiny");
    let (gpu, _) = backends(Target::Emulator(emulator(Some(&folder))), &checkpoint);
    let input = gpu.upload(random_matrix(0, 3, checkpoint.info().hidden_size)).unwrap();
    let output = gpu.linear(&input, &checkpoint.architecture.head, Precision::F32).unwrap();
    gpu.download(output).unwrap_err().to_string()
}

#[test]
fn a_missing_barrier_is_caught() {
    let error = error_with("        __syncthreads();\n#pragma unroll 2", "#pragma unroll 2");
    assert!(error.contains("of multiply") && (error.contains("race") || error.contains("never written")), "{error}");
    let error = error_with("        __syncthreads();\n    }\n\n    // The partial", "    }\n\n    // The partial");
    assert!(error.contains("a race, as from a missing barrier"), "{error}");
}

#[test]
fn an_access_out_of_bounds_is_caught() {
    let error = error_with("first_row + row < product.rows ? input_row", "first_row + row <= product.rows ? input_row");
    assert!(error.contains("an access out of bounds") && error.contains("of multiply"), "{error}");
}
