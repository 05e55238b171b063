//! The WASI that a probe sees. Language runtimes import files and sockets whether or not they use
//! them, so the real interfaces are linked, and nothing is granted.

use std::time::Duration;

use bytes::Bytes;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use wasmtime_wasi::p2::pipe::MemoryInputPipe;
use wasmtime_wasi::{HostWallClock, WasiCtx};

use crate::log::Log;

pub(crate) fn context(log: &Log, stdin: &Bytes) -> WasiCtx {
    WasiCtx::builder()
        .stdin(MemoryInputPipe::new(stdin.clone()))
        .stdout(log.clone())
        .stderr(log.clone())
        .wall_clock(StoppedClock)
        .secure_random(ChaCha8Rng::seed_from_u64(0))
        .insecure_random(ChaCha8Rng::seed_from_u64(1))
        .insecure_random_seed(0)
        .allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false)
        .build()
}

struct StoppedClock;

impl HostWallClock for StoppedClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}
