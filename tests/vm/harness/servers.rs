//! Servers for a guest to reach, in the folder `site` of a test's host. `servers.py` says what they do.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::Host;

/// The password of the git server, and the value of `TOKEN` for thawbox.
pub const TOKEN: &str = "s3cr3t-of-the-operator";

const PREPARE: &str = "set -e; mkdir -p site; cd site; : >seen; git init -q --bare --template= repo.git
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=root -keyout root.key -out root.pem -addext keyUsage=keyCertSign
    $new -subj /CN=server -keyout server.key -out server.pem -CA root.pem -CAkey root.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:api.test,DNS:other.test";

/// Dropping it ends them.
pub struct Servers {
    process: Child,
    pub http: u16,
    /// Its certificate is for `api.test` and `other.test`, under `site/root.pem`.
    pub https: u16,
    pub raw: u16,
}

impl Servers {
    /// The flags that give both names an address, and keep a log.
    pub const HOSTS: &str = "--add-host api.test:127.0.0.1 --add-host other.test:127.0.0.1 --network-log log";

    pub fn start(host: &Host) -> Self {
        let prepared = Command::new("sh").current_dir(host.path("")).args(["-c", PREPARE]).output().unwrap();
        assert!(prepared.status.success(), "{}", String::from_utf8_lossy(&prepared.stderr));
        host.set_env("TOKEN", TOKEN);
        let mut python = Command::new("python3");
        python.current_dir(host.path("site")).env("TOKEN", TOKEN).args(["-c", include_str!("servers.py")]);
        let mut process =
            python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("install python3");
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let mut ports = line.split_whitespace().map(|port| port.parse().unwrap());
        let [http, https, raw] = [(); 3].map(|()| ports.next().expect("the servers listen"));
        Self { process, http, https, raw }
    }

    /// The logged events of one kind.
    pub fn events(host: &Host, kind: &str) -> Vec<Value> {
        let log = host.read("log");
        // The last line may be half written.
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|event| event["kind"] == kind)
            .collect()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
