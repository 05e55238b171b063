use std::path::Path;

use kengine_base::CancelToken;
use kengine_engine::{BatchRow, Checkpoint, Context, Device, Kernel, Model, Placement, Row};

pub fn load(name: &str) -> Box<dyn Model> {
    let checkpoint =
        Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name)).unwrap();
    Placement { device: Device::Cpu, kernel: Kernel::fastest(), threads: 2, batch_tokens: 512 }
        .load(&checkpoint, &CancelToken::default())
        .unwrap()
}

pub fn rows(positions: impl IntoIterator<Item = u32>, context: Context) -> Vec<BatchRow> {
    let row = |position: u32| Row { pass: 0, item: 0, position, token: (position * 37 + 5) % 53 };
    positions.into_iter().map(|position| BatchRow { row: row(position), context, wants_logits: true }).collect()
}
