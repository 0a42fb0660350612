//! Downloads, from a mock of the hub on this machine.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Output;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;
use tensorkiln::language::Hub;
use tensorkiln_import::decoder::Storage;
use tensorkiln_ir::DType;

use super::commands::{assert_fails, folder, printed, program};
use super::tiny::Tiny;

const SHARD: &str = "model-2-of-2.safetensors";

/// How one file is sent.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Cut,
    /// Cut, with a length in the last answer that agrees.
    Short,
    Flipped,
    WebPage,
    Stalled,
    /// Refused with status 503, once.
    Busy,
    /// Cut after some bytes more each time, by a server that takes ranges.
    Breaking,
}

#[derive(Default)]
struct State {
    commit: u8,
    fault: Option<(&'static str, Fault)>,
    /// The head of each request, and whether the storage got it.
    requests: Vec<(bool, String)>,
}

/// A hub that has the folder `model` as `owner/tiny`, and keeps weights on a second server.
struct Mock {
    folder: TempDir,
    endpoint: String,
    state: Arc<Mutex<State>>,
}

fn head(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n").to_lowercase()
}

fn serve(answer: impl Fn(TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
    address
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Mock {
    fn new() -> Self {
        let (folder, state) = (folder(), Arc::<Mutex<State>>::default());
        let server = |storage: Option<String>| {
            let (files, state) = (folder.path().join("model"), state.clone());
            serve(move |mut stream| {
                let (request, mut state) = (head(&stream), state.lock().unwrap());
                state.requests.push((storage.is_none(), request.clone()));
                let path = request.split(' ').nth(1).unwrap_or_default();
                let name = path.rsplit('/').next().unwrap();
                let fault = state.fault.filter(|it| it.0 == name).map(|it| it.1);
                let commit = format!("X-Repo-Commit: {}\r\n", hex([state.commit; 20]));
                state.fault.take_if(|_| fault == Some(Fault::Busy));
                drop(state);
                let (mut status, mut headers, mut body) =
                    match (fs::read(files.join(name)), &storage) {
                        _ if fault == Some(Fault::Busy) => (503, String::new(), Vec::new()),
                        _ if path.starts_with("/owner/other") => (401, String::new(), Vec::new()),
                        (Err(_), _) => (404, commit, Vec::new()),
                        (Ok(body), None) => (200, format!("ETag: \"{}\"\r\n", hex([7; 32])), body),
                        (Ok(body), _) if path.starts_with("/cache/") => (200, commit, body),
                        (Ok(body), Some(storage)) => {
                            let blob =
                                [format!("blob {}\0", body.len()).as_bytes(), &body].concat();
                            let (place, hash) = match name.ends_with(".json") {
                                true => ("/cache", digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob)),
                                false => (&**storage, digest(&SHA256, &body)),
                            };
                            let (hash, size) = (hex(hash), body.len());
                            let linked =
                                format!("X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {size}\r\n");
                            (
                                302,
                                format!("{commit}{linked}Location: {place}/{name}\r\n"),
                                Vec::new(),
                            )
                        }
                    };
                let fault = fault.filter(|_| status == 200);
                let from =
                    request.split("range: bytes=").nth(1).and_then(|it| it.split('-').next());
                if let Some(from) = from.filter(|_| fault == Some(Fault::Breaking)) {
                    let range = format!(
                        "Content-Range: bytes {from}-{}/{}\r\n",
                        body.len() - 1,
                        body.len()
                    );
                    (status, headers) = (206, headers + &range);
                    body.drain(..from.parse::<usize>().unwrap());
                }
                let whole = body.len();
                match fault {
                    Some(Fault::Flipped) => body[whole - 9] ^= 1,
                    Some(Fault::WebPage) => body = format!("{:whole$}", "<html>").into(),
                    Some(Fault::Breaking) => body.truncate(10_000),
                    Some(_) => body.truncate(100),
                    None => {}
                }
                let length = if fault == Some(Fault::Short) { body.len() } else { whole };
                let head =
                    format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\n\r\n");
                let _ = stream.write_all(&[head.into_bytes(), body].concat());
                if fault == Some(Fault::Stalled) {
                    let _ = stream.read(&mut [0]);
                }
            })
        };
        let endpoint = server(Some(server(None)));
        Self { folder, endpoint, state }
    }

    fn run(&self, name: &str, variables: &[(&str, &str)]) -> Output {
        let line = format!("generate {name} --prompt a --max-tokens 3 --temperature 0");
        let mut command = program(self.folder.path(), &line);
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_OFFLINE", "0");
        command.envs(variables.iter().copied()).output().unwrap()
    }

    fn spoil(&self, fault: Option<(&'static str, Fault)>) {
        self.state.lock().unwrap().fault = fault;
    }

    fn take_requests(&self) -> Vec<(bool, String)> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn a_bad_download_is_not_kept_and_a_good_one_is() {
    let hub = Mock::new();
    for (file, fault, words) in [
        ("config.json", Fault::WebPage, "web page"),
        ("tokenizer.json", Fault::Flipped, "its hash is"),
        (SHARD, Fault::Cut, "cannot download model-2-of-2.safetensors"),
        (SHARD, Fault::Short, "it ends after 100 of"),
        (SHARD, Fault::Flipped, "its hash is"),
    ] {
        hub.spoil(Some((file, fault)));
        assert_fails(hub.run("owner/tiny", &[]), words);
        assert_fails(hub.run("owner/tiny", OFFLINE), "has not been downloaded");
    }
    hub.spoil(None);
    hub.take_requests();
    let local = printed(hub.run("model", OFFLINE));
    assert_eq!(printed(hub.run("owner/tiny", &[])), local);
    assert!(hub.take_requests().iter().all(|(_, head)| !head.contains("model-1-of-2")));
    assert_eq!(printed(hub.run("owner/tiny", OFFLINE)), local);
    assert_fails(hub.run("owner/other", &[]), "HF_TOKEN");
    assert_fails(hub.run("owner/tiny/absent.gguf", &[]), "the hub has no absent.gguf");
    assert_fails(hub.run("model/typo", &[]), "cannot read model/typo");
}

#[test]
fn all_files_are_of_one_commit_and_only_the_hub_gets_the_token() {
    let hub = Mock::new();
    hub.spoil(Some((SHARD, Fault::Cut)));
    assert_fails(hub.run("owner/tiny", &[]), SHARD);
    let newer = Tiny::new("qwen2", json!({}));
    newer.write_folder(&hub.folder.path().join("model"), DType::F32, 2);
    *hub.state.lock().unwrap() = State { commit: 1, ..State::default() };
    let downloaded = printed(hub.run("owner/tiny", &[("HF_TOKEN", "secret")]));
    assert_eq!(downloaded, printed(hub.run("model", OFFLINE)));
    let requests = hub.take_requests();
    assert!(requests.iter().all(|(is_storage, head)| head.contains("secret") != *is_storage));
    assert_eq!(requests.iter().filter(|(_, head)| head.contains("/resolve/main/")).count(), 1);
}

#[test]
fn what_an_earlier_release_kept_is_used_if_it_is_whole() {
    let (hub, tiny) = (Mock::new(), Tiny::new("llama", json!({})));
    let kept = hub.folder.path().join("home/tensorkiln/owner/tiny");
    fs::write(tiny.write_folder(&kept, DType::F32, 2).join(".complete"), "").unwrap();
    printed(hub.run("owner/tiny", OFFLINE));

    tiny.write_gguf(&hub.folder.path().join("model/a.gguf"), Storage::Plain(DType::F32));
    fs::write(kept.join("a.gguf"), "<html>Sign in</html>").unwrap();
    assert_fails(hub.run("owner/tiny/a.gguf", OFFLINE), "has not been downloaded whole");
    printed(hub.run("owner/tiny/a.gguf", &[]));
}

#[test]
fn a_proxy_is_used_or_refused_but_never_passed_by() {
    let (hub, asked) = (Mock::new(), Arc::<Mutex<Vec<String>>>::default());
    let log = asked.clone();
    let proxy = serve(move |mut stream| {
        log.lock().unwrap().push(head(&stream));
        let _ = stream.write_all(b"HTTP/1.1 502 X\r\nContent-Length: 0\r\n\r\n");
    });
    assert_fails(hub.run("owner/tiny", &[("HTTP_PROXY", &proxy)]), "cannot download");
    for unusable in [&proxy.replace("http", "socks5"), "not an address"] {
        assert_fails(hub.run("owner/tiny", &[("ALL_PROXY", unusable)]), "is set, but not to");
    }
    assert!(!asked.lock().unwrap().is_empty() && hub.take_requests().is_empty());
    printed(hub.run("owner/tiny", &[("HTTP_PROXY", &proxy), ("NO_PROXY", "other, 127.0.0.1")]));
}

#[test]
fn a_stalled_body_is_an_error() {
    // This client is in the test's own process, and would go through the developer's proxy.
    if std::env::vars_os()
        .any(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"))
    {
        return;
    }
    let hub = Mock::new();
    hub.spoil(Some(("config.json", Fault::Stalled)));
    let client = Hub::from_env().endpoint(&hub.endpoint).folder(hub.folder.path().join("home"));
    let result = client.timeout(Duration::from_millis(200)).download("owner/tiny", |_, _, _| ());
    let message = crate::failure(result);
    assert!(message.contains("timeout") || message.contains("HF_HUB_OFFLINE"), "{message}");
}

#[test]
fn a_download_tries_again_and_goes_on_where_it_broke_off() {
    let hub = Mock::new();
    hub.spoil(Some((SHARD, Fault::Cut)));
    assert_fails(hub.run("owner/tiny", &[]), SHARD);
    hub.spoil(Some((SHARD, Fault::Breaking)));
    hub.take_requests();
    let local = printed(hub.run("model", OFFLINE));
    assert_eq!(printed(hub.run("owner/tiny", &[])), local);
    let requests = hub.take_requests();
    for from in [100, 10_100, 40_100] {
        assert!(requests.iter().any(|(_, head)| head.contains(&format!("range: bytes={from}-"))));
    }
    hub.spoil(Some(("config.json", Fault::Busy)));
    assert_eq!(printed(hub.run("owner/again", &[])), local);
}

#[test]
fn the_cache_and_the_token_of_hugging_faces_tools_are_used() {
    let (hub, commit) = (Mock::new(), hex([3; 20]));
    let home = hub.folder.path().join("home");
    let cached = home.join("hub/models--owner--tiny");
    let snapshot = cached.join("snapshots").join(&commit);
    Tiny::new("llama", json!({})).write_folder(&snapshot, DType::F32, 2);
    fs::create_dir(cached.join("refs")).unwrap();
    fs::write(cached.join("refs/main"), commit).unwrap();
    assert_eq!(printed(hub.run("owner/tiny", OFFLINE)), printed(hub.run("model", OFFLINE)));
    printed(hub.run("owner/tiny", &[]));
    assert!(hub.take_requests().is_empty());

    fs::remove_file(snapshot.join(SHARD)).unwrap();
    assert_fails(hub.run("owner/tiny", OFFLINE), "has not been downloaded whole");
    fs::write(home.join("token"), "secret\n").unwrap();
    printed(hub.run("owner/tiny", &[]));
    let requests = hub.take_requests();
    assert!(requests.iter().all(|(is_storage, head)| head.contains("secret") != *is_storage));
}

#[test]
fn an_onnx_file_comes_with_its_external_data() {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let location = [field(1, b"location"), field(2, b"a.data")].concat();
    // One float called w, which lies in a.data and is the graph's output.
    let weight = [&[8, 1, 16, 1], &field(8, b"w")[..], &field(13, &location), &[112, 1]].concat();
    let graph = [field(5, &weight), field(12, &field(1, b"w"))].concat();
    let model = [&[8, 8], &field(7, &graph)[..], &field(8, &[16, 17])].concat();
    let hub = Mock::new();
    fs::write(hub.folder.path().join("model/a.onnx"), model).unwrap();
    fs::write(hub.folder.path().join("model/a.data"), 2.5f32.to_le_bytes()).unwrap();
    let run = |line: &str, offline| {
        let mut command = program(hub.folder.path(), line);
        command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_OFFLINE", offline).output().unwrap()
    };
    assert!(printed(run("run owner/tiny/onnx/a.onnx", "0")).contains("2.5"));
    assert!(printed(run("inspect owner/tiny/onnx/a.onnx", "1")).contains("w: f32[1]"));
    printed(run("bench owner/tiny/onnx/a.onnx --seconds 0", "1"));
    assert_fails(run("run owner/tiny", "1"), "the path of an ONNX file");
}
