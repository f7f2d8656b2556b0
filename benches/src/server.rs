//! `thawbox serve` on loopback, and a blocking client for it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::{self, Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::id::random_hex;
use thawbox_sandbox::{Config, Jail, S3};
use thawbox_store::IoContext;
use ureq::Agent;

use crate::Error;

/// A first base snapshot may have to be built.
const TIMEOUT: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_millis(50);

/// Dropping it ends it, and removes its sandboxes.
pub struct Server(Child);

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    url: String,
    key: String,
}

/// The server's answer to a request for a sandbox.
#[derive(Deserialize)]
pub struct ServedSandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "envdAccessToken")]
    token: String,
}

impl Server {
    /// Returns once it is ready. Its home folder is `home` in `folder`, and `flag` is added to its command line.
    pub async fn start(folder: &Path, config: &Config, flag: &str) -> Result<(Self, Client), Error> {
        let mut config = config.clone();
        config.volumes.clear();
        config.s3 = S3::default();
        config.network.ports.clear();
        config.allow_sensitive = None;
        let no_jail = config.jail.take_if(|jail| *jail == Jail::Off).map(|_| "--jail=off");
        let file = folder.join("config.json");
        fs::write(&file, json!(config).to_string()).io_context("write", &file)?;
        let log = folder.join("log");
        let key = format!("e2b_{}", random_hex(16)?);

        let mut command =
            process::Command::new(env::current_exe().map_err(Error::system("find this program"))?);
        command
            .args(["serve", "--listen=0", "--on-shutdown=remove", flag, "--config"])
            .arg(file)
            .args(no_jail);
        command.env("THAWBOX_API_KEY", &key).env("THAWBOX_HOME", folder.join("home"));
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log).io_context("create", &log)?);
        let mut server = Self(command.spawn().map_err(Error::system("start a server"))?);
        loop {
            let has_ended = !matches!(server.0.try_wait(), Ok(None));
            let text = fs::read_to_string(&log).io_context("read", &log)?;
            let lines: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
            let url = lines.iter().find_map(|line| line["url"].as_str());
            if let Some(url) = url.filter(|_| lines.iter().any(|line| line["event"] == "ready")) {
                let agent =
                    Agent::config_builder().proxy(None).timeout_recv_response(Some(TIMEOUT)).build().into();
                return Ok((server, Client { agent, url: url.into(), key }));
            }
            if has_ended {
                return Err(Error::Server(text));
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None))
            && kill_process(Pid::from_child(&self.0), Signal::TERM).is_ok()
        {
            let _ = self.0.wait();
        }
    }
}

impl Client {
    pub fn create(&self) -> Result<ServedSandbox, Error> {
        let request = self.agent.post(format!("{}/v2/sandboxes", self.url)).header("x-api-key", &self.key);
        let answer = request.send(r#"{"templateID":"default"}"#)?.into_body().read_to_vec()?;
        serde_json::from_slice(&answer).map_err(Error::system("read the server's answer"))
    }

    /// Runs a command to its end, and returns when its first output came.
    pub fn run(&self, sandbox: &ServedSandbox, argv: &[String]) -> Result<Instant, Error> {
        let start = json!({ "process": { "cmd": argv[0], "args": argv[1..] }, "stdin": false }).to_string();
        let envelope = [&[0][..], &(start.len() as u32).to_be_bytes(), start.as_bytes()].concat();
        let request = self.agent.post(format!("{}/process.Process/Start", self.url));
        let request = request.header("e2b-sandbox-id", &sandbox.id).header("x-access-token", &sandbox.token);
        let mut stream =
            request.content_type("application/connect+json").send(envelope)?.into_body().into_reader();

        let mut messages = Vec::new();
        while let Ok(message) = next_message(&mut stream) {
            if message["event"]["start"].is_null() {
                messages.push((Instant::now(), message));
            }
        }
        match messages.iter().find_map(|(_, message)| message["event"]["end"]["exitCode"].as_i64()) {
            Some(0) => Ok(messages[0].0),
            Some(code) => Err(Error::Command(argv.join(" "), code as u8)),
            None => Err(Error::Server(
                messages.last().map(|(_, message)| message.to_string()).unwrap_or_default(),
            )),
        }
    }

    pub fn remove(&self, sandbox: &ServedSandbox) -> Result<(), Error> {
        let url = format!("{}/sandboxes/{}", self.url, sandbox.id);
        self.agent.delete(url).header("x-api-key", &self.key).call()?;
        Ok(())
    }

    /// Waits until a pool of one is full.
    pub fn wait_for_pool(&self) -> Result<(), Error> {
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            let answer =
                self.agent.get(format!("{}/metrics", self.url)).header("x-api-key", &self.key).call()?;
            if answer.into_body().read_to_string()?.contains("thawbox_sandboxes{state=\"pooled\"} 1\n") {
                return Ok(());
            }
            thread::sleep(POLL);
        }
        Err(Error::Server("its pool does not fill".into()))
    }
}

fn next_message(stream: &mut impl Read) -> io::Result<Value> {
    let mut prefix = [0; 5];
    stream.read_exact(&mut prefix)?;
    let [_flags, length @ ..] = prefix;
    Ok(serde_json::from_reader(stream.take(u32::from_be_bytes(length).into()))?)
}
