//! Servers on loopback: a real registry, and mocks that stand in front of it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use serde_json::{Value, json};
use thawbox_store::Blobs;

use crate::fixtures::Workshop;

const REFERENCE_VARIABLE: &str = "THAWBOX_TEST_PULL";

/// Debian's `docker-registry`, with the workshop's `v1` as `team/app`. Dropping it ends it.
pub struct Registry {
    process: Child,
    pub address: String,
}

impl Registry {
    pub fn start(shop: &Workshop) -> Self {
        Self::with_tls(shop, json!({}))
    }

    pub fn with_tls(shop: &Workshop, tls: Value) -> Self {
        let storage = json!({ "filesystem": { "rootdirectory": shop.path("registry") } });
        let config =
            json!({ "version": "0.1", "storage": storage, "http": { "addr": "127.0.0.1:0", "tls": tls } });
        fs::write(shop.path("registry.json"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.arg("serve").arg(shop.path("registry.json")).stdout(Stdio::null());
        let process = command.stderr(Stdio::piped()).spawn().expect("install docker-registry");
        let mut registry = Self { process, address: String::new() };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap());
        let announced =
            |line: String| Some(line.split_once("listening on ")?.1.split(['"', ',']).next()?.to_owned());
        registry.address =
            (&mut log).lines().map(Result::unwrap).find_map(announced).expect("the registry listens");
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        shop.copy(&format!("oci:oci:v1 docker://{}/team/app:latest", registry.address));
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub target: String,
    pub host: String,
    pub authorization: String,
    pub range: String,
    pub body: String,
}

/// An HTTP server that lasts as long as the process.
pub struct Mock {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub fn start(answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let answer = Mutex::new(answer);
        Self::concurrent(move |request| answer.lock().unwrap()(request))
    }

    /// `answer` may wait for other requests.
    pub fn concurrent(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let answer = Arc::new(answer);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = mock.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                requests.lock().unwrap().push(request.clone());
                let answer = answer.clone();
                thread::spawn(move || stream.write_all(&answer(&request)));
            }
        });
        mock
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let mut reader = BufReader::new(stream);
    let mut request = Request::default();
    let mut length = 0;
    for line in (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()) {
        let (name, value) = line.split_once(' ').unwrap();
        match &*name.to_lowercase() {
            "get" | "post" => request.target = value.replace(" HTTP/1.1", ""),
            "host:" => request.host = value.into(),
            "authorization:" => request.authorization = value.into(),
            "range:" => request.range = value.into(),
            "content-length:" => length = value.parse().unwrap(),
            _ => {}
        }
    }
    reader.take(length).read_to_string(&mut request.body).unwrap();
    request
}

/// `head` is a status, and perhaps header lines.
pub fn reply(head: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let head = head.replace('\n', "\r\n");
    let body = body.as_ref();
    [
        format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(),
        body,
    ]
    .concat()
}

pub fn redirect(address: &str, request: &Request) -> Vec<u8> {
    reply(&format!("307 Moved\nLocation: http://{address}{}", request.target), "")
}

/// Runs the calling test again in a process that has the workshop as its home and `PATH`, and only these
/// other variables. There, [`is_puller`] pulls `team/app`. Returns the progress and the outcome.
pub fn pull_with(shop: &Workshop, address: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).current_dir(shop.path(""));
    command
        .env_clear()
        .envs(["HOME", "PATH"].map(|name| (name, shop.path(""))))
        .envs(variables.iter().copied());
    let output = command.env(REFERENCE_VARIABLE, format!("{address}/team/app")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Does the work of a process that [`pull_with`] started, if this is one.
pub fn is_puller() -> bool {
    let Ok(reference) = env::var(REFERENCE_VARIABLE) else { return false };
    match thawbox_rootfs::pull(
        &reference,
        &thawbox_rootfs::Login::Stored,
        u64::MAX,
        &|| false,
        &Blobs::new("blobs".into()),
        &|line| eprintln!("{line}"),
    ) {
        Ok(_) => eprintln!("pulled"),
        Err(error) => eprintln!("{error}"),
    }
    true
}

#[track_caller]
pub fn assert_says(output: &str, text: &str) {
    assert!(output.contains(text), "expected {text:?} in {output:?}");
}
