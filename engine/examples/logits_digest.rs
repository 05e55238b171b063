//! Prints a digest of each checkpoint's f32 logits, in prefill and decode. Every CPU must print the same.

use std::path::Path;

use anyhow::Result;
use kengine_base::{CancelToken, hex};
use kengine_engine::{Batch, BatchRow, Checkpoint, Context, Device, Kernel, NoHooks, Placement, Precisions, Row};
use sha2::{Digest, Sha256};

fn main() -> Result<()> {
    let placement = Placement { device: Device::Cpu, kernel: Kernel::fastest(), threads: 2, batch_tokens: 512 };
    eprintln!("kernel {}", placement.kernel.name());
    for path in std::env::args().skip(1) {
        let model = placement.load(&Checkpoint::open(Path::new(&path))?, &CancelToken::default())?;
        let cache = model.open_cache();
        let (context, vocabulary, mut digest) =
            (Context::Extend(cache.id()), model.info().vocab_size as u32, Sha256::new());
        for positions in [0..66, 66..71, 71..72] {
            let row = |position: u32| Row { pass: 0, item: 0, position, token: (position * 37 + 5) % vocabulary };
            let rows = positions.map(|position| BatchRow { row: row(position), context, wants_logits: true }).collect();
            model.forward(Batch::new(rows, Precisions::F32), &mut NoHooks, &mut |_, logits| {
                logits.to_host()?.values().iter().for_each(|logit| digest.update(logit.to_le_bytes()));
                Ok(())
            })?;
        }
        println!("{} {path}", hex(&digest.finalize()));
    }
    Ok(())
}
