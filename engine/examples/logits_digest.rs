//! Prints a digest of each checkpoint's f32 logits, in prefill and decode. Every CPU must print the same.

use std::path::Path;

use anyhow::Result;
use kengine_engine::{Batch, Checkpoint, Context, Device, Kernel, NoHooks, Placement, Precisions, Row, Seat, hex};
use sha2::{Digest, Sha256};

fn main() -> Result<()> {
    let placement =
        Placement { device: Device::Cpu, kernel: Kernel::fastest(), threads: 2, precisions: Precisions::F32 };
    eprintln!("kernel {}", placement.kernel.name());
    for path in std::env::args().skip(1) {
        let mut model = placement.load(Checkpoint::open(Path::new(&path))?)?;
        let (context, vocabulary, mut digest) =
            (Context::Extend(model.open_cache()), model.info().vocab_size as u32, Sha256::new());
        for positions in [0..66, 66..71, 71..72] {
            let row = |position: u32| Row { pass: 0, item: 0, position, token: (position * 37 + 5) % vocabulary };
            let seats = positions.map(|position| Seat { row: row(position), context, wants_logits: true }).collect();
            model.forward(Batch::new(seats), &mut NoHooks, &mut |_, logits| {
                logits.values().iter().for_each(|logit| digest.update(logit.to_le_bytes()));
                Ok(())
            })?;
        }
        println!("{} {path}", hex(&digest.finalize()));
    }
    Ok(())
}
