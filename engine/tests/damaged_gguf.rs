//! Damage to a GGUF header gives an error or a model, and never a panic.

use std::path::Path;

use kengine_engine::Checkpoint;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

#[test]
fn a_header_with_random_bytes_changed_never_panics() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), ChaCha8Rng::seed_from_u64(1));
    let (path, mut refused) = (folder.path().join("model.gguf"), 0);
    for name in ["mixtral", "qwen2_moe"] {
        let whole = std::fs::read(
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/fixtures/models/gguf/{name}.gguf")),
        )
        .unwrap();
        let last_name = whole.windows(6).rposition(|window| window == b"blk.2.").unwrap();
        for round in 0..600 {
            let mut bytes = whole.clone();
            // Half of the rounds go to the settings, which come first.
            let at = random.next_u32() as usize % if round % 2 == 0 { 900 } else { last_name };
            bytes[at] = [0, 0xff, bytes[at] ^ 1, random.next_u32() as u8][round / 2 % 4];
            std::fs::write(&path, bytes).unwrap();
            refused += usize::from(Checkpoint::open(&path).and_then(|model| model.text().tokenizer()).is_err());
        }
    }
    assert!((300..1200).contains(&refused), "{refused} were refused");
}
