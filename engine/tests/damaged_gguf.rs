//! Damage to a GGUF header gives an error or a model, and never a panic.

use std::path::Path;

use kengine_base::CancelToken;
use kengine_engine::{Batch, BatchRow, Checkpoint, Context, Device, Kernel, NoHooks, Placement, Precisions, Row};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Returns whether the model got through a few tokens. A damaged setting may make its values overflow.
fn runs(checkpoint: &Checkpoint) -> bool {
    let placement = Placement { device: Device::Cpu, kernel: Kernel::fastest(), threads: 1, batch_tokens: 512 };
    let model = placement.load(checkpoint, &CancelToken::default()).unwrap();
    let cache = model.open_cache();
    let row = |position| BatchRow {
        row: Row { pass: 0, item: 0, position, token: position },
        context: Context::Extend(cache.id()),
        wants_logits: true,
    };
    model.forward(Batch::new((0..3).map(row).collect(), Precisions::F32), &mut NoHooks, &mut |_, _| Ok(())).is_ok()
}

#[test]
fn a_header_with_random_bytes_changed_never_panics() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), ChaCha8Rng::seed_from_u64(1));
    let (path, mut refused, mut ran) = (folder.path().join("model.gguf"), 0, 0);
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
            match Checkpoint::open(&path).and_then(|model| model.text().tokenizer().map(|_| model)) {
                Ok(model) => ran += usize::from(runs(&model)),
                Err(_) => refused += 1,
            }
        }
    }
    assert!((300..1200).contains(&refused), "{refused} were refused");
    assert!(ran > 0, "none of the accepted models ran");
}
