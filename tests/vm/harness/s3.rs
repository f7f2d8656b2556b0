//! MinIO on loopback. thawbox reaches it through a [`Proxy`], and tests reach it directly, with curl.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use tempfile::TempDir;

use super::{Host, Proxy, eventually};

pub const BUCKET: &str = "agents";
const ROOT_ID: &str = "operator";
const ROOT_SECRET: &str = "the-operators-secret";

/// Has one empty bucket. Dropping it ends it.
pub struct Minio {
    pub proxy: Proxy,
    process: Child,
    address: String,
    _data: TempDir,
}

/// What curl signs with.
pub struct Keys {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

impl Keys {
    pub fn root() -> Self {
        Self { id: ROOT_ID.into(), secret: ROOT_SECRET.into(), token: None }
    }
}

impl Minio {
    /// Gives `host` the credentials.
    pub fn start(host: &Host) -> Self {
        let data = tempfile::tempdir().unwrap();
        let mut command = Command::new("minio");
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", data.path());
        command.envs([("MINIO_ROOT_USER", ROOT_ID), ("MINIO_ROOT_PASSWORD", ROOT_SECRET)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        command.args(["server", "--address", "127.0.0.1:0"]).arg(data.path().join("objects"));
        let mut process =
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().expect("install minio");
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let announced = |line: String| Some(line.split_once("API: http://")?.1.trim().to_owned());
        let address = (&mut log).lines().map(Result::unwrap).find_map(announced).expect("MinIO listens");
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        let minio = Self { proxy: Proxy::start(address.clone()), process, address, _data: data };
        eventually("MinIO has made a bucket", || minio.request(&Keys::root(), "PUT", "", &[], b"").0 == 200);
        minio.admit(host);
        minio
    }

    /// Gives another host the credentials.
    pub fn admit(&self, host: &Host) {
        host.set_env("AWS_ACCESS_KEY_ID", ROOT_ID);
        host.set_env("AWS_SECRET_ACCESS_KEY", ROOT_SECRET);
    }

    /// The flag that leads thawbox here.
    pub fn endpoint(&self) -> String {
        format!("--s3-endpoint http://{}", self.proxy.address)
    }

    /// The flags for a sandbox of this user, in the organization `acme`.
    pub fn user(&self, id: &str) -> String {
        let role = "arn:aws:iam::123456789012:role/sandbox";
        format!("{} --s3-bucket {BUCKET} --s3-role {role} --s3-org acme --s3-user {id}", self.endpoint())
    }

    /// Returns the status and the body. `target` follows the bucket's name, and must be as it is signed:
    /// encoded, and with its parameters in order.
    pub fn request(
        &self,
        keys: &Keys,
        method: &str,
        target: &str,
        headers: &[&str],
        body: &[u8],
    ) -> (u16, Vec<u8>) {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "-w", "%{http_code}", "-X", method]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", &format!("{}:{}", keys.id, keys.secret)]);
        let token = keys.token.as_ref().map(|token| format!("x-amz-security-token: {token}"));
        for header in
            headers.iter().copied().chain(token.as_deref()).chain(["x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        {
            curl.args(["-H", header]);
        }
        if method == "PUT" {
            curl.args(["--data-binary", "@-", "-H", "content-type: application/octet-stream"]);
        }
        curl.arg(format!("http://{}/{BUCKET}/{target}", self.address));
        let mut curl = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("install curl");
        curl.stdin.take().unwrap().write_all(body).unwrap();
        let mut output = curl.wait_with_output().unwrap().stdout;
        let status = output.split_off(output.len() - 3);
        (String::from_utf8(status).unwrap().parse().unwrap(), output)
    }

    #[track_caller]
    pub fn put(&self, key: &str, body: impl AsRef<[u8]>) {
        assert_eq!(self.request(&Keys::root(), "PUT", &encode(key), &[], body.as_ref()).0, 200, "{key}");
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let (status, body) = self.request(&Keys::root(), "GET", &encode(key), &[], b"");
        (status == 200).then_some(body)
    }

    #[track_caller]
    pub fn text(&self, key: &str) -> String {
        String::from_utf8(self.get(key).expect(key)).unwrap()
    }

    /// The first thousand keys that begin with `prefix`.
    #[track_caller]
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        self.list(&format!("?list-type=2&prefix={}", encode(prefix).replace('/', "%2F")))
    }

    /// The keys of the multipart uploads that have been begun, and neither completed nor aborted.
    #[track_caller]
    pub fn uploads(&self) -> Vec<String> {
        self.list("?uploads=")
    }

    #[track_caller]
    fn list(&self, query: &str) -> Vec<String> {
        let (status, body) = self.request(&Keys::root(), "GET", query, &[], b"");
        let body = String::from_utf8(body).unwrap();
        assert_eq!(status, 200, "{body}");
        elements(&body, "Key")
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The text of each XML element with this name.
pub fn elements(document: &str, name: &str) -> Vec<String> {
    document
        .split(&format!("<{name}>"))
        .skip(1)
        .filter_map(|rest| Some(rest.split_once('<')?.0.into()))
        .collect()
}

fn encode(key: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte);
    key.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
