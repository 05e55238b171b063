//! Downloads, from a mock hub on the loopback interface.

use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::fixtures;
use crate::mock::{self, Reply, Server, empty};
use crate::scratch::{Launch, Scratch};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A fault answers some requests in the hub's place.
type Fault = Box<dyn FnMut(&str, Reply) -> Reply + Send>;

/// The hub serves each folder of its own scratch folder as the repository `owner/FOLDER`.
struct Hub {
    files: Scratch,
    server: Server,
    fault: Arc<Mutex<Fault>>,
}

impl Hub {
    fn new() -> Self {
        let (files, fault) = (Scratch::new(), Arc::new(Mutex::new(Box::new(|_: &str, sound| sound) as Fault)));
        ["tiny-f16-shards", "gguf"].iter().for_each(|model| files.add_model(model));
        let (root, shared) = (files.path(""), fault.clone());
        let server = Server::new(move |request| shared.lock().unwrap()(request, serve(&root, request)));
        Self { files, server, fault }
    }

    /// `fault` gets each request with the sound reply to it.
    fn set(&self, fault: impl FnMut(&str, Reply) -> Reply + Send + 'static) {
        *self.fault.lock().unwrap() = Box::new(fault);
    }

    /// Mends the hub, and returns the requests since the last call.
    fn mend(&self) -> Vec<String> {
        self.set(|_, sound| sound);
        self.server.take_requests()
    }

    fn online(&self, launch: Launch) -> Launch {
        launch.env("HF_ENDPOINT", format!("http://{}", self.server.host)).env("HF_HUB_OFFLINE", "0")
    }

    fn run(&self, scratch: &Scratch, model: &str) -> Launch {
        scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("checkpoints")[model]["input_ids"]})]);
        self.online(scratch.job(&format!("run --model owner/{model} --input in.jsonl --max-tokens 10 --ignore-eos")))
    }

    #[track_caller]
    fn assert_no_weights_fetched(&self) {
        let requests = self.mend();
        assert!(!requests.iter().any(|request| request.starts_with("GET") && is_for_weights(request)), "{requests:?}");
    }
}

fn is_for_weights(request: &str) -> bool {
    mock::path(request).ends_with(".safetensors")
}

fn serve(root: &std::path::Path, request: &str) -> Reply {
    let parts: Vec<&str> = mock::path(request).splitn(6, '/').collect();
    let Some(mut bytes) = parts.get(5).and_then(|file| std::fs::read(root.join(parts[2]).join(file)).ok()) else {
        return empty("404 Not Found\r\nX-Error-Code: EntryNotFound");
    };
    let range = request.split_once("range: bytes=");
    let start: usize = range.map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    let (status, etag) = (if start > 0 { "206 Partial Content" } else { "200 OK" }, mock::sha256(&bytes));
    let head =
        format!("{status}\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", bytes.len() - start);
    Some((head, bytes.split_off(start)))
}

fn gated(request: &str, sound: Reply) -> Reply {
    if request.contains("authorization: Bearer secret") {
        sound
    } else {
        empty("401 Unauthorized\r\nX-Error-Code: GatedRepo")
    }
}

fn cached(file: &str) -> String {
    format!("hf/hub/models--owner--tiny/{file}")
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    for model in ["tiny", "tiny-f16-shards"] {
        hub.run(&scratch, model).succeeds();
        assert_eq!(
            scratch.table("generations")[0]["generated_ids"],
            fixtures::facts("checkpoints")[model]["generated_ids"]
        );
        assert_eq!(scratch.json("out/run.json")["model"]["revision"], COMMIT);
        assert_eq!(scratch.text(&format!("hf/hub/models--owner--{model}/refs/main")), COMMIT);
        assert!(scratch.path(&format!("hf/hub/models--owner--{model}/snapshots/{COMMIT}/config.json")).exists());
        hub.mend();
        hub.run(&scratch, model).succeeds();
        assert_eq!(hub.mend(), [""; 0]);
    }
}

#[test]
fn a_broken_download_is_never_used_and_resumes() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    hub.set(|request, mut reply| {
        reply.iter_mut().filter(|_| is_for_weights(request)).for_each(|(_, body)| body[60_000] ^= 1);
        reply
    });
    hub.run(&scratch, "tiny").fails(&["model.safetensors", "do not match the hub's digest"]);
    // The hub hangs up at the same byte, however often it is asked.
    let rest = scratch.bytes("tiny/model.safetensors").len() - 50_000;
    hub.set(move |request, mut reply| {
        reply.iter_mut().filter(|_| is_for_weights(request)).for_each(|(_, body)| body.truncate(body.len() - rest));
        reply
    });
    hub.run(&scratch, "tiny").fails(&["model.safetensors", "truncated at 50000"]);
    hub.mend();
    hub.run(&scratch, "tiny").succeeds();
    assert!(hub.mend().iter().any(|request| request.contains("range: bytes=50000-")));
}

#[test]
fn a_refusal_says_what_to_do() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    hub.set(|_, _| None);
    hub.run(&scratch, "tiny").fails(&["owner/tiny", "check the network"]);
    hub.run(&scratch, "tiny").env("HF_HUB_OFFLINE", "1").fails(&["owner/tiny", "HF_HUB_OFFLINE"]);
    hub.mend();
    hub.run(&scratch, "absent").fails(&["owner/absent", "no config.json"]);
    hub.set(gated);
    hub.run(&scratch, "tiny").fails(&["owner/tiny is gated", "HF_TOKEN"]);
    scratch.write("hf/token", "secret\n");
    hub.run(&scratch, "tiny").succeeds();
}

#[test]
fn inspecting_a_model_fetches_none_of_its_weights() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    let online = |line: &str| hub.online(scratch.kengine(line));
    for model in ["tiny", "tiny-f16-shards"] {
        scratch.add_model(model);
        let [remote, local] = ["owner/", ""].map(|owner| online(&format!("model inspect {owner}{model}")).summary());
        assert!(remote["tensors"].is_null() && remote["revision"] == COMMIT);
        ["supported", "parameters", "stages"].iter().for_each(|field| assert_eq!(remote[field], local[field]));
        assert!(remote["weights_bytes"].as_u64() >= local["weights_bytes"].as_u64());
    }
    hub.assert_no_weights_fetched();

    let file = "owner/gguf/olmoe.gguf";
    assert!(online(&format!("model inspect {file}")).summary()["tensors"].is_null());
    assert!(!scratch.path("hf/hub/models--owner--gguf/blobs").exists());
    online(&format!("run --model {file} --prompt the --max-tokens 1")).succeeds();
    assert!(scratch.kengine(&format!("model inspect {file}")).summary()["tensors"].is_array());
}

#[test]
fn only_the_hubs_own_word_is_recorded_as_a_missing_file() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    hub.set(|request, sound| if request.contains("_config.json") { empty("404 Not Found") } else { sound });
    hub.run(&scratch, "tiny").fails(&["404 for tokenizer_config.json"]);
    hub.assert_no_weights_fetched();
    hub.set(|request, sound| if request.contains("generation_config") { empty("404 Not Found") } else { sound });
    assert!(hub.run(&scratch, "tiny").succeeds().stderr.contains("without a reason for generation_config.json,"));
    assert!(!scratch.path(&cached(&format!(".no_exist/{COMMIT}/generation_config.json"))).exists());
    assert!(scratch.path(&cached(&format!(".no_exist/{COMMIT}/added_tokens.json"))).exists());
    hub.mend();
    hub.run(&scratch, "tiny").succeeds();
    assert!(scratch.path(&cached(&format!("snapshots/{COMMIT}/generation_config.json"))).exists());
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    hub.set(
        |request, sound| if request.contains("tokenizer.json") { empty("503 Busy\r\nRetry-After: 0") } else { sound },
    );
    let printed = hub.run(&scratch, "tiny").fails(&["tokenizer.json", "503"]);
    assert_eq!(printed.stderr.matches("trying again").count(), 5);
    hub.assert_no_weights_fetched();

    hub.set(|_, _| empty("429 Too Many Requests\r\nRetry-After: 86400"));
    hub.run(&scratch, "tiny").fails(&["429", "86400 s"]);

    let mut refusals = vec![
        "502 Bad Gateway",
        "429 Too Many Requests\r\nRetry-After: 2",
        "429 Too Many Requests\r\nRateLimit: \"resolvers\";r=0;t=0",
        "500 Internal Server Error\r\nRetry-After: Wed, 21 Oct 2015 07:28:00 GMT",
    ]
    .into_iter();
    hub.set(move |request, sound| match request.starts_with("GET") && is_for_weights(request) {
        true => refusals.next().map_or(sound, empty),
        false => sound,
    });
    let stderr = hub.run(&scratch, "tiny").succeeds().stderr;
    let waits: Vec<&str> = stderr.lines().filter_map(|line| Some(line.split_once("trying again in ")?.1)).collect();
    assert_eq!(waits, ["1 s", "2 s", "0 s", "0 s"]);
}

#[test]
fn a_cache_that_another_client_filled_needs_no_network_and_no_token() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    let names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    scratch.write(&cached("refs/main"), COMMIT);
    for name in names {
        scratch.write(&cached(&format!("snapshots/{COMMIT}/{name}")), scratch.bytes(&format!("tiny/{name}")));
    }
    let list = |names: &[&str]| {
        let files: serde_json::Map<_, _> = names.iter().map(|name| (name.to_string(), json!({}))).collect();
        scratch
            .write(&cached(&format!("trees/{COMMIT}.json")), json!({"format_version": 1, "files": files}).to_string());
    };
    hub.set(gated);
    hub.run(&scratch, "tiny").succeeds();
    list(&names);
    hub.run(&scratch, "tiny").succeeds();
    assert_eq!(hub.mend(), [""; 0]);

    // The listing shows that the other client left a file out.
    list(&[&names[..], &["chat_template.jinja"]].concat());
    assert!(
        hub.run(&scratch, "tiny")
            .env("HF_HUB_OFFLINE", "1")
            .succeeds()
            .stderr
            .contains("chat_template.jinja is not cached")
    );
    hub.run(&scratch, "tiny").succeeds();
    assert!(scratch.path(&cached(&format!("snapshots/{COMMIT}/chat_template.jinja"))).exists());
}

#[test]
fn a_token_follows_a_redirect_within_the_hub_but_not_to_another_port() {
    let (scratch, hub, storage) = (Scratch::new(), Hub::new(), Hub::new());
    let (own, other) = (hub.server.host.clone(), storage.server.host.clone());
    hub.set(move |request, sound| {
        let path = mock::path(request);
        if let Some(rest) = path.strip_prefix("/owner/") {
            // The hub's redirect for a small file may give its digest but not its size.
            let digest = mock::sha256(&sound.unwrap_or_default().1);
            return empty(&format!(
                "307 Temporary Redirect\r\nLocation: http://{own}/renamed/{rest}\r\nX-Linked-Etag: {digest}"
            ));
        }
        let (head, body) = gated(request, sound)?;
        if !is_for_weights(request) {
            return Some((head, body));
        }
        let metadata = format!(
            "X-Linked-Etag: {}\r\nX-Linked-Size: {}\r\nX-Repo-Commit: {COMMIT}",
            mock::sha256(&body),
            body.len()
        );
        empty(&format!("302 Found\r\nLocation: http://{other}{path}\r\n{metadata}"))
    });
    hub.run(&scratch, "tiny").env("HF_TOKEN", "secret").succeeds();
    let requests = storage.mend();
    assert!(requests.len() == 1 && requests[0].starts_with("GET") && !requests[0].contains("secret"), "{requests:?}");
}

#[test]
fn the_proxy_for_the_scheme_wins_over_the_one_for_all() {
    let (scratch, hub, proxy) = (Scratch::new(), Hub::new(), Server::new(|_| empty("403 Forbidden")));
    let secure = |launch: Launch| launch.env("HF_ENDPOINT", format!("https://{}", hub.server.host));
    let with_proxies = || {
        let launch = hub.run(&scratch, "tiny").env("ALL_PROXY", format!("socks5://{}", hub.server.host));
        launch.env("HTTPS_PROXY", format!("http://{}", proxy.host))
    };
    secure(with_proxies()).fails(&["cannot reach"]);
    assert!(proxy.take_requests()[0].starts_with(&format!("CONNECT {}", hub.server.host)));
    with_proxies().env("NO_PROXY", "example.org, 127.0.0.1").succeeds();
    assert_eq!(proxy.take_requests(), [""; 0]);
}

#[test]
fn what_will_be_refused_is_refused_before_the_weights_are_fetched() {
    let hub = Hub::new();
    let job = |line: &str, parts: &[&str]| {
        let scratch = Scratch::new();
        hub.online(scratch.job(line)).fails(parts);
        assert!(!scratch.path("hf/hub/models--owner--gguf/blobs").exists());
        hub.assert_no_weights_fetched();
    };
    job("run --model owner/tiny-f16-shards --prompt sea", &["no tokenizer.json"]);
    job("score --model owner/tiny --prompt a --chat", &["needs an answer"]);

    let size = |head: String| head.replace("Content-Length:", "X-Linked-Size: 60000000000\r\nContent-Length:");
    hub.set(move |request, sound| {
        sound.map(|(head, body)| (if is_for_weights(request) { size(head) } else { head }, body))
    });
    job("run --model owner/tiny --prompt sea", &["60.0 GB", "hf download owner/tiny model.safetensors"]);

    hub.files.write("tiny/hf_quant_config.json", json!({"quantization": {"quant_algo": "NVFP4_AWQ"}}).to_string());
    job("run --model owner/tiny --prompt sea", &["hf_quant_config.json", "NVFP4_AWQ"]);

    hub.files.edit_json("tiny-f16-shards/model.safetensors.index.json", |index| {
        index["weight_map"]["model.extra"] = "a.safetensors".into()
    });
    job("run --model owner/tiny-f16-shards --prompt sea", &["model.extra is unused"]);

    let mut file = hub.files.bytes("gguf/olmoe.gguf");
    let at = file.windows(17).position(|window| window == b"blk.1.attn_k_norm").unwrap();
    file[at + 11] = b'x';
    hub.files.write("gguf/olmoe.gguf", file);
    job("run --model owner/gguf/olmoe.gguf --prompt sea", &["blk.1.attn_k_norm.weight is missing"]);
}

#[test]
fn the_shards_of_towers_are_fetched_only_for_pruning() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    let towers = crate::multimodal::shard_by_tower(&hub.files, "kimi_k25");
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("families")["input_ids"]})]);
    let swept = hub.online(scratch.job("sweep --model owner/kimi_k25 --input in.jsonl --proxies-only")).succeeds();
    assert!(swept.stderr.contains("towers are skipped") && !hub.mend().concat().contains("towers.safetensors"));
    scratch.kengine("prune out --keep 4 --by reap --out small").fails(&["towers"]);
    hub.online(scratch.kengine("prune out --keep 4 --by reap --out small")).succeeds();
    assert_eq!(crate::multimodal::towers_in(&scratch, "small"), towers);
}

#[test]
fn a_tiktoken_file_and_model_optimizers_settings_are_fetched() {
    let (scratch, hub, name) = (Scratch::new(), Hub::new(), "qwen3_moe-modelopt-nvfp4");
    hub.files.add_model(name);
    crate::tiktoken::add_tokenizer(&hub.files, name);
    // These letters are among the few tokens that the tiny model has.
    hub.online(scratch.job(&format!("sweep --model owner/{name} --prompt A1B2C --proxies-only"))).succeeds();
    hub.online(scratch.kengine("prune out --keep 4 --by reap --out small")).succeeds();
    scratch.job("score --model small --prompt A1B2C").succeeds();
}

#[test]
fn a_pruned_model_gets_its_licence_its_tokenizer_and_its_code() {
    let (scratch, hub) = (Scratch::new(), Hub::new());
    let wanted = [
        ("LICENSE", "MIT"),
        ("merges.txt", "a b"),
        ("additional_chat_templates/tool_use.jinja", "{{ tools }}"),
        ("configuration_mine.py", "from .helpers import Base\n"),
        ("helpers.py", "    from .configuration_mine import Mine\n"),
        ("tokenization_mine.py", ""),
    ];
    for files in [&hub.files, &scratch] {
        wanted
            .iter()
            .chain(&[("train.py", ""), ("LICENCE-WEIGHTS.rst", "")])
            .for_each(|(name, text)| files.write(&format!("tiny/{name}"), text));
        let classes = json!({"AutoConfig": "configuration_mine.Mine", "AutoModel": "other/repo--modeling.Model", "Auto": "..train.X"});
        files.edit_json("tiny/config.json", |config| config["auto_map"] = classes);
        files.edit_json("tiny/tokenizer_config.json", |config| {
            config["auto_map"] = json!({"AutoTokenizer": ["tokenization_mine.Mine", null]})
        });
    }
    for model in ["owner/tiny", "tiny"] {
        hub.online(scratch.job(&format!("sweep --model {model} --prompt seashore --proxies-only"))).succeeds();
        let offline = scratch.kengine("prune out --keep 4 --by reap --out small --force").succeeds().stderr;
        assert_eq!(offline.contains("will lack configuration_mine.py"), model != "tiny", "{offline}");
        let mut refusal = Some("429 Too Many Requests\r\nRetry-After: 0");
        hub.set(move |_, sound| refusal.take().map_or(sound, empty));
        hub.online(scratch.kengine("prune out --keep 4 --by reap --out small --force")).succeeds();
        wanted.iter().for_each(|(name, text)| assert_eq!(scratch.text(&format!("small/{name}")), *text));
        assert!(!scratch.path("small/train.py").exists());
    }
    assert!(scratch.path("small/LICENCE-WEIGHTS.rst").exists());
}
