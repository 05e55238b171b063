//! A GPU for tests: the program in `tests/emulator/`, which runs the kernels' source on the CPU.

use std::io::{self, BufWriter, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};

use super::driver::Driver;
use super::records::{Address, Kernel};

#[derive(Clone, Copy)]
enum Request {
    Allocate,
    Release,
    Write,
    Read,
    Launch,
    FreeBytes,
}

/// The bytes that a request has for the name of a kernel.
const NAME_BYTES: usize = 32;

pub(super) struct Emulator(Mutex<Process>);

struct Process {
    child: Child,
    requests: BufWriter<ChildStdin>,
    replies: ChildStdout,
    /// What the emulator said when it stopped.
    fault: String,
}

impl Emulator {
    pub fn start(mut command: Command) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            started.with_context(|| format!("cannot start the emulator {}", command.get_program().display()))?;
        let (requests, replies) = child.stdin.take().zip(child.stdout.take()).context("the emulator has no pipes")?;
        Ok(Self(Mutex::new(Process { child, requests: BufWriter::new(requests), replies, fault: String::new() })))
    }

    /// Sends a request with its address, count and number of blocks. It waits only if there is a `reply` to fill.
    fn send(&self, request: Request, numbers: [u64; 3], name: &str, payload: &[u8], reply: &mut [u8]) -> Result<()> {
        let Process { child, requests, replies, fault } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut exchange = || -> io::Result<()> {
            requests.write_all(bytemuck::cast_slice(&[&[request as u64][..], &numbers].concat()))?;
            requests.write_all(format!("{name:\0<NAME_BYTES$}").as_bytes())?;
            requests.write_all(payload)?;
            if reply.is_empty() { Ok(()) } else { requests.flush().and_then(|()| replies.read_exact(reply)) }
        };
        exchange().map_err(|error| {
            let said = child.stderr.take().map(io::read_to_string);
            fault.push_str(&said.and_then(Result::ok).unwrap_or_default());
            anyhow!("the emulated GPU stopped at {} ({error})", fault.trim())
        })
    }

    fn ask(&self, request: Request, count: usize) -> Result<u64> {
        let mut reply = [0; size_of::<u64>()];
        self.send(request, [0, count as u64, 0], "", &[], &mut reply).map(|()| u64::from_ne_bytes(reply))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The emulator may have stopped by itself, and has nothing to save.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Driver for Emulator {
    fn free_bytes(&self) -> Result<usize> {
        Ok(self.ask(Request::FreeBytes, 0)? as usize)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(Some(self.ask(Request::Allocate, bytes)?).filter(|&address| address != 0))
    }

    fn release(&self, allocation: Address) {
        // If the emulator has stopped, its next request says why.
        self.send(Request::Release, [allocation, 0, 0], "", &[], &mut []).ok();
    }

    fn write(&self, allocation: Address, bytes: &[u8]) -> Result<()> {
        self.send(Request::Write, [allocation, bytes.len() as u64, 0], "", bytes, &mut [])
    }

    fn read(&self, allocation: Address, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.send(Request::Read, [allocation + offset as u64, bytes.len() as u64, 0], "", &[], bytes)
    }

    fn launch(&self, kernel: Kernel, blocks: usize, table: Address, count: usize) -> Result<()> {
        self.send(Request::Launch, [table, count as u64, blocks as u64], kernel.name(), &[], &mut [])
    }
}
