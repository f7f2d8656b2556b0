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
    /// The flags that give both names an address.
    pub const HOSTS: &str = "--add-host api.test:127.0.0.1 --add-host other.test:127.0.0.1";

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

    /// The events of one kind in all the audit logs of `host`.
    pub fn events(host: &Host, kind: &str) -> Vec<Value> {
        let logs = host.call("audit --json").rows();
        let records = logs.iter().flat_map(|log| host.sandbox(log["id"].as_str().unwrap()).audit());
        records.filter(|record| record["event"] == kind).collect()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
