//! Fetching by name, from a stand-in for the hub on this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::common::{Scratch, fails, files_in, stored, succeeds};

const COMMIT: &str = "0123abcd";

struct Hub {
    address: String,
    /// The paths that have been asked for.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    /// It has the stored model as `owner/tiny`. A mirror leaves out the headers that name a file's version.
    fn start(is_mirror: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|each| serve(each, is_mirror, &requests)));
        hub
    }

    fn command(&self, scratch: &Scratch, line: &str) -> Command {
        let mut command = scratch.command(line);
        command.env("HF_ENDPOINT", &self.address).env_remove("HF_HUB_OFFLINE");
        for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn serve(mut stream: TcpStream, is_mirror: bool, requests: &Mutex<Vec<String>>) {
    let head = Vec::from_iter(BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let path = head[0].split(' ').nth(1).unwrap();
    requests.lock().unwrap().push(path.into());

    let mut files = files_in(&stored("model"));
    let body = match path.strip_prefix("/owner/tiny/resolve/main/") {
        Some(name) => files.remove(Path::new(name)),
        None if path.starts_with("/api/models/owner/tiny/") => {
            let names = files.keys().map(|name| name.to_str().unwrap()).chain(["onnx/model.onnx", "pytorch_model.bin"]);
            let siblings = Vec::from_iter(names.map(|name| json!({"rfilename": name})));
            Some(json!({"sha": COMMIT, "siblings": siblings}).to_string().into())
        }
        None => None,
    };
    let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
    let body = body.unwrap_or_default();
    let size = body.len();
    let version = if is_mirror { String::new() } else { format!("ETag: \"{size}\"\r\nX-Repo-Commit: {COMMIT}\r\n") };
    let sizes = format!("Content-Length: {size}\r\nContent-Range: bytes 0-0/{size}\r\n");
    let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n{version}{sizes}\r\n");
    // A client that wanted only the headers has hung up.
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

#[test]
fn a_name_is_fetched_once_into_the_cache() {
    for is_mirror in [false, true] {
        let scratch = Scratch::new();
        let hub = Hub::start(is_mirror);
        scratch.write("bad.jsonl", "{}");
        fails(&mut hub.command(&scratch, "train owner/tiny bad.jsonl"), &["line 1"]);
        assert!(!hub.take_requests().iter().any(|path| path.ends_with(".safetensors")), "the data is checked first");

        succeeds(&mut hub.command(&scratch, "train owner/tiny chats.jsonl --lora --steps 1 --out out"));
        assert!(scratch.files(&format!("cache/hub/models--owner--tiny/snapshots/{COMMIT}")) == scratch.files("model"));
        let adapter_config = std::fs::read_to_string(scratch.path("out/adapter_config.json")).unwrap();
        assert!(adapter_config.contains("\"owner/tiny\""), "{adapter_config}");

        hub.take_requests();
        succeeds(&mut hub.command(&scratch, "eval owner/tiny chats.jsonl"));
        assert_eq!(hub.take_requests(), ["/api/models/owner/tiny/revision/main"]);
        // Offline.
        scratch.evaluates_to("owner/tiny chats.jsonl", "chats");
    }
}

#[test]
fn a_wrong_name_is_refused_and_a_wrong_path_is_not_sent() {
    let scratch = Scratch::new();
    let hub = Hub::start(false);
    fails(&mut hub.command(&scratch, "eval owner/absent chats.jsonl"), &["owner/absent", "404", "HF_TOKEN"]);
    hub.take_requests();
    for path in ["/models/private", "./private/model", "private"] {
        fails(&mut hub.command(&scratch, &format!("eval {path} chats.jsonl")), &["there is no folder", path]);
    }
    assert!(hub.take_requests().is_empty());
}
