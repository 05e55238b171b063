//! An HTTP server on the loopback interface, whose answers a test writes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sha2::{Digest, Sha256};

/// The status with any headers, and the body. `None` hangs up.
pub type Reply = Option<(String, Vec<u8>)>;

pub fn empty(head: &str) -> Reply {
    Some((format!("{head}\r\nContent-Length: 0"), Vec::new()))
}

pub fn with_body(body: impl Into<Vec<u8>>) -> Reply {
    let body = body.into();
    Some((format!("200 OK\r\nContent-Length: {}", body.len()), body))
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The path in a request's first line.
pub fn path(request: &str) -> &str {
    request.split(' ').nth(1).unwrap()
}

pub struct Server {
    pub host: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gets a request's head, with the names of its headers in lower case.
    pub fn new(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
                let mut reader = BufReader::new(&stream);
                // A client that tries TLS first is hung up on.
                if !reader.fill_buf().is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase)) {
                    continue;
                }
                let lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = lines.collect::<Vec<_>>().join("\n");
                requests.lock().unwrap().push(request.clone());
                let Some((head, body)) = answer(&request) else { continue };
                let body = if request.starts_with("HEAD") { &[][..] } else { &body };
                // The client may have read all that it wants.
                let _ = stream
                    .write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat());
            }
        });
        server
    }

    /// Returns the requests since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
