use std::path::Path;

use kengine_engine::{Checkpoint, Context, Device, Kernel, Model, Placement, Precision, Precisions, Row, Seat};

pub fn load(device: Device, precision: Precision) -> Box<dyn Model> {
    let checkpoint =
        Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models/tiny")).unwrap();
    Placement { device, kernel: Kernel::fastest(), threads: 2, precisions: Precisions::all(precision) }
        .load(checkpoint)
        .unwrap()
}

pub fn seats(positions: impl IntoIterator<Item = u32>, context: Context) -> Vec<Seat> {
    let row = |position: u32| Row { pass: 0, item: 0, position, token: (position * 37 + 5) % 301 };
    positions.into_iter().map(|position| Seat { row: row(position), context, wants_logits: true }).collect()
}
