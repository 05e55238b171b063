//! The mistakes that a probe can make, by name.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kengine_probe::{Candidates, ColumnKind, Result, Routing, Table, Tensor, log, model, open_stream, open_tensors};

/// Faults wait for this position, so that some output has been written by then.
pub const POSITION: u32 = 4;

static KEPT: AtomicU32 = AtomicU32::new(0);

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

pub fn commit(fault: &str, tensor: &Tensor, candidates: &Candidates) -> Result {
    let row = tensor.read(0, 1);
    let all_experts: Vec<u32> = (0..model::experts()).collect();
    match fault {
        "error" => return Err("a \u{1b}[31mdeliberate\nerror".into()),
        "panic" => panic!("a deliberate panic"),
        "exit" => std::process::exit(0),
        "loop" => loop {
            black_box(());
        },
        "sleep" => std::thread::sleep(Duration::from_secs(3600)),
        "recurse" => drop(black_box(recurse(0))),
        "allocate" => loop {
            black_box(Vec::<u8>::with_capacity(1 << 24)).leak();
        },
        "flood-output" => {
            let stream = open_stream("flood")?;
            loop {
                stream.append(&[0; 1 << 16]);
            }
        }
        "flood-tensors" => {
            let file = open_tensors("flood")?;
            loop {
                file.append("first", 1, &[1.0]);
                file.append("second", 1, &[2.0]);
            }
        }
        "flood-log" => loop {
            log("more");
        },
        "flood-stdout" => loop {
            println!("{}", "more ".repeat(100));
        },
        "hoard-files" => (0..).try_for_each(|index| open_stream(&format!("file-{index}")).map(std::mem::forget))?,
        "escape" => drop(Table::open("../x", &[("a", ColumnKind::Uint32)])?),
        "same-name" => drop(Table::open("seen", &[("a", ColumnKind::Uint32)])?),
        "nan" => tensor.write(0, &vec![f32::NAN; row.len()]),
        "scale-nan" => tensor.scale(&[0], f32::NAN),
        "wrong-length" => tensor.write(0, &row[1..]),
        "wrong-row" => drop(tensor.read(u32::MAX, 2)),
        "write-under-read" => tensor.write(0, &row),
        "keep-handle" => KEPT.store(tensor.handle(), Relaxed),
        "exclude-all" => candidates.exclude(&[0], &all_experts),
        "force-all" => candidates.force(&[0], &all_experts),
        _ => {}
    }
    Ok(())
}

pub fn commit_in_routing(fault: &str, routing: &Routing) {
    let (mut experts, mut weights) = (routing.experts(), routing.weights());
    match fault {
        "bad-expert" => experts[0] = Some(99),
        "nan-weight" => weights[0] = f32::NAN,
        "short-routing" => experts.truncate(1),
        // SAFETY: none, which is the fault. A stale handle can only make the host refuse a call.
        "keep-handle" if KEPT.load(Relaxed) != 0 => drop(unsafe { Tensor::from_handle(KEPT.load(Relaxed)) }.rows()),
        _ => return,
    }
    routing.write(0, &experts, &weights);
}

/// Prints what the sandbox lets a probe see of the machine.
pub fn tell_surroundings() {
    let files = ["/", "."].map(|folder| std::fs::read_dir(folder).is_ok());
    let socket = std::net::TcpListener::bind("127.0.0.1:0").is_ok();
    println!(
        "sandbox files {files:?} variables {} arguments {} socket {socket}",
        std::env::vars().count(),
        std::env::args().count()
    );
    let now = SystemTime::now().duration_since(UNIX_EPOCH).map(|time| time.as_secs());
    eprint!("clock {now:?} random {}", RandomState::new().hash_one(0));
}
