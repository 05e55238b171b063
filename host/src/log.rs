//! Collects what a probe logs and prints, up to its limit.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError, StreamResult};

use crate::limits::{Limits, Quota};

/// What a line costs beyond its text, so that a flood of short ones ends soon too.
const LINE_BYTES: usize = 16;

struct Buffer {
    text: Vec<u8>,
    quota: Quota,
}

#[derive(Clone)]
pub(crate) struct Log(Arc<Mutex<Buffer>>);

impl Log {
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Mutex::new(Buffer { text: Vec::new(), quota: Quota::log(limits) })))
    }

    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn append(&self, text: &[u8]) -> wasmtime::Result<()> {
        let mut buffer = self.buffer();
        buffer.quota.spend(text.len() + LINE_BYTES * text.iter().filter(|&&byte| byte == b'\n').count())?;
        buffer.text.extend_from_slice(text);
        Ok(())
    }

    /// What has come since the last call.
    pub fn take(&self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.buffer().text)).into_owned()
    }
}

impl IsTerminal for Log {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Log {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 asks for this, and it is not linked.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(MemoryOutputPipe::new(0))
    }
}

impl OutputStream for Log {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.append(&bytes).map_err(StreamError::Trap)
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 * 1024)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Log {
    async fn ready(&mut self) {}
}
