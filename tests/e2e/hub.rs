//! Downloads, from a mock hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::fixtures;
use crate::scratch::{Launch, Scratch};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Sound,
    Gated,
    /// It hangs up halfway through the weights, however often it is asked.
    Stalls,
    Corrupts,
    HangsUp,
}

struct Hub {
    endpoint: String,
    /// Also the requests so far.
    state: Arc<Mutex<(Mood, Vec<String>)>>,
}

impl Hub {
    fn new(mood: Mood) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::new(Mutex::new((mood, Vec::new()))),
        };
        let state = hub.state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &state)));
        hub
    }

    fn turn(&self, mood: Mood) -> Vec<String> {
        std::mem::replace(&mut *self.state.lock().unwrap(), (mood, Vec::new())).1
    }

    fn run(&self, scratch: &Scratch, model: &str) -> Launch {
        scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("checkpoints")[model]["input_ids"]})]);
        let line = format!("run --model owner/{model} --input in.jsonl --max-tokens 10 --ignore-eos");
        scratch.job(&line).env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_OFFLINE", "0")
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<(Mood, Vec<String>)>) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = lines.join("\n").to_lowercase();
    let mood = {
        let mut state = state.lock().unwrap();
        state.1.push(request.clone());
        state.0
    };
    let parts: Vec<&str> = request.split(' ').nth(1).unwrap().split('/').collect();
    let file = std::fs::read(fixtures::path(&format!("models/{}/{}", parts[2], parts[5])));
    let (head, body) = match file {
        _ if mood == Mood::HangsUp => return,
        _ if mood == Mood::Gated && !request.contains("authorization: bearer secret") => {
            ("401 Unauthorized\r\nX-Error-Code: GatedRepo\r\nContent-Length: 0".into(), Vec::new())
        }
        Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound\r\nContent-Length: 0".into(), Vec::new()),
        Ok(mut bytes) => {
            let etag: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
            let start: usize = request
                .split_once("range: bytes=")
                .map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
            let status = if start > 0 { "206 Partial Content" } else { "200 OK" };
            let head = format!(
                "{status}\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}",
                bytes.len() - start
            );
            match mood {
                Mood::Stalls if parts[5].ends_with(".safetensors") => bytes.truncate(50_000),
                Mood::Corrupts if parts[5].ends_with(".safetensors") => bytes[60_000] ^= 1,
                _ => {}
            }
            (head, if request.starts_with("get") { bytes.split_off(start) } else { Vec::new() })
        }
    };
    stream.write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), &body].concat()).unwrap();
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let (scratch, hub) = (Scratch::new(), Hub::new(Mood::Sound));
    for model in ["tiny", "tiny-f16-shards"] {
        hub.run(&scratch, model).succeeds();
        assert_eq!(
            scratch.table("generations")[0]["generated_ids"],
            fixtures::facts("checkpoints")[model]["generated_ids"]
        );
        assert_eq!(scratch.json("out/run.json")["model"]["revision"], COMMIT);
        assert_eq!(scratch.text(&format!("hf/hub/models--owner--{model}/refs/main")), COMMIT);
        assert!(scratch.path(&format!("hf/hub/models--owner--{model}/snapshots/{COMMIT}/config.json")).exists());
        hub.turn(Mood::Sound);
        hub.run(&scratch, model).succeeds();
        assert_eq!(hub.turn(Mood::Sound), [""; 0]);
    }
}

#[test]
fn a_broken_download_is_never_used_and_resumes() {
    let (scratch, hub) = (Scratch::new(), Hub::new(Mood::Corrupts));
    hub.run(&scratch, "tiny").fails(&["model.safetensors", "do not match the hub's digest"]);
    hub.turn(Mood::Stalls);
    hub.run(&scratch, "tiny").fails(&["model.safetensors", "truncated at 50000"]);
    hub.turn(Mood::Sound);
    hub.run(&scratch, "tiny").succeeds();
    assert!(hub.turn(Mood::Sound).iter().any(|request| request.contains("range: bytes=50000-")));
}

#[test]
fn a_refusal_says_what_to_do() {
    let (scratch, hub) = (Scratch::new(), Hub::new(Mood::HangsUp));
    hub.run(&scratch, "tiny").fails(&["owner/tiny", "check the network"]);
    hub.run(&scratch, "tiny").env("HF_HUB_OFFLINE", "1").fails(&["owner/tiny", "HF_HUB_OFFLINE"]);
    hub.turn(Mood::Sound);
    hub.run(&scratch, "absent").fails(&["owner/absent", "no config.json"]);
    hub.turn(Mood::Gated);
    hub.run(&scratch, "tiny").fails(&["owner/tiny is gated", "HF_TOKEN"]);
    scratch.write("hf/token", "secret\n");
    hub.run(&scratch, "tiny").succeeds();
}

#[test]
fn inspecting_a_model_fetches_none_of_its_weights() {
    let (scratch, hub) = (Scratch::new(), Hub::new(Mood::Sound));
    let online = |line: &str| scratch.kengine(line).env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_OFFLINE", "0");
    for model in ["tiny", "tiny-f16-shards"] {
        scratch.add_model(model);
        let [remote, local] = ["owner/", ""].map(|owner| online(&format!("model inspect {owner}{model}")).summary());
        assert!(remote["tensors"].is_null() && remote["revision"] == COMMIT);
        ["supported", "parameters", "stages"].iter().for_each(|field| assert_eq!(remote[field], local[field]));
        assert!(remote["weights_bytes"].as_u64() >= local["weights_bytes"].as_u64());
    }
    assert!(
        !hub.turn(Mood::Sound).iter().any(|request| request.starts_with("get") && request.contains(".safetensors "))
    );

    let file = "owner/gguf/olmoe.gguf";
    assert!(online(&format!("model inspect {file}")).summary()["tensors"].is_null());
    assert!(!scratch.path("hf/hub/models--owner--gguf/blobs").exists());
    online(&format!("run --model {file} --prompt the --max-tokens 1")).succeeds();
    assert!(scratch.kengine(&format!("model inspect {file}")).summary()["tensors"].is_array());
}
