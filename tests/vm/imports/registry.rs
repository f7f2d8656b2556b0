//! Debian's `docker-registry` on loopback.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::json;

use crate::harness::Host;

/// Dropping it ends it.
pub struct Registry {
    process: Child,
    pub address: String,
}

impl Registry {
    pub fn start(host: &Host) -> Self {
        let storage = json!({ "filesystem": { "rootdirectory": host.path("registry") } });
        let config = json!({ "version": "0.1", "storage": storage, "http": { "addr": "127.0.0.1:0" } });
        host.write("registry.json", config.to_string());
        let mut command = Command::new("docker-registry");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.arg("serve").arg(host.path("registry.json")).stdout(Stdio::null());
        let process = command.stderr(Stdio::piped()).spawn().expect("install docker-registry");
        let mut registry = Self { process, address: String::new() };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap());
        let announced =
            |line: String| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned());
        registry.address =
            (&mut log).lines().map(Result::unwrap).find_map(announced).expect("the registry listens");
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
