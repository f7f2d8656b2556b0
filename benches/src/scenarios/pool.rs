//! From a request for a sandbox to its first output, through a server that keeps a pool.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::{self, Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use thawbox_machine::unblock;
use thawbox_sandbox::serving::random_hex;
use thawbox_sandbox::{Host, Jail};
use thawbox_store::IoContext;
use ureq::Agent;

use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

/// A first template may have to be built.
const PATIENCE: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_millis(50);

/// `thawbox serve` with a pool of one. Dropping it ends it.
struct Server(Child);

#[derive(Clone)]
struct Client {
    agent: Agent,
    url: String,
    key: String,
}

/// The server runs on this machine even under emulation, as it does for users.
pub async fn measure(users: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let platform = users.platform(users.choose_accel(plan.config.accel)?)?;
    let folder = super::work_folder(&platform)?;
    users.blueprint(&plan.config).await?;
    users.clone().with_home(&folder.path().join("home"))?.copy_image(users, plan.config.image.as_deref())?;
    let (_server, client) = Server::start(folder.path(), plan).await?;

    let direct = plan.commands().swap_remove(0);
    let quoted: Vec<_> = direct.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
    let in_shell = vec!["/bin/bash".into(), "-l".into(), "-c".into(), quoted.join(" ")];
    let mut rounds = Rounds::default();
    for (case, argv) in [(format!("bash -l -c: {}", direct.join(" ")), in_shell), (direct.join(" "), direct)]
    {
        let client = client.clone();
        rounds.add((Scenario::Pool, Subject::Thawbox, &case), Unit::Milliseconds, move || {
            let (client, argv) = (client.clone(), argv.clone());
            unblock(move || client.sample(&argv).map(|sample| [sample]))
        });
    }
    rounds.run(plan.runs, &*platform.progress).await
}

impl Server {
    async fn start(folder: &Path, plan: &Plan) -> Result<(Self, Client), Error> {
        let mut config = plan.config.clone();
        (config.volumes, config.s3, config.network.ports, config.allow_sensitive) = Default::default();
        let no_jail = config.jail.take_if(|jail| *jail == Jail::Off).map(|_| "--jail=off");
        let [file, log] = ["config.json", "log"].map(|name| folder.join(name));
        fs::write(&file, json!(config).to_string()).doing("write", &file)?;
        let key = format!("e2b_{}", random_hex(16)?);

        let mut command =
            process::Command::new(env::current_exe().map_err(Error::system("find this program"))?);
        command
            .args(["serve", "--listen=0", "--pool=1", "--on-shutdown=remove", "--config"])
            .arg(file)
            .args(no_jail);
        command.env("THAWBOX_API_KEY", &key).env("THAWBOX_HOME", folder.join("home"));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).doing("create", &log)?);
        let mut server = Self(command.spawn().map_err(Error::system("start a server"))?);
        loop {
            let has_ended = !matches!(server.0.try_wait(), Ok(None));
            let text = fs::read_to_string(&log).doing("read", &log)?;
            let lines: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
            let url = lines.iter().find_map(|line| line["url"].as_str());
            if let Some(url) = url.filter(|_| lines.iter().any(|line| line["event"] == "ready")) {
                let agent =
                    Agent::config_builder().proxy(None).timeout_recv_response(Some(PATIENCE)).build().into();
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
    fn sample(&self, argv: &[String]) -> Result<Sample, Error> {
        self.await_pool()?;
        let began = Instant::now();
        let create = self.agent.post(format!("{}/v2/sandboxes", self.url)).header("x-api-key", &self.key);
        let sandbox = create.send(r#"{"templateID":"default"}"#)?.into_body().read_to_vec()?;
        let sandbox: Value =
            serde_json::from_slice(&sandbox).map_err(Error::system("read the server's answer"))?;
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|key| sandbox[key].as_str().unwrap_or_default());
        let created = began.elapsed();

        let start = json!({ "process": { "cmd": argv[0], "args": argv[1..] }, "stdin": false }).to_string();
        let request = self.agent.post(format!("{}/process.Process/Start", self.url));
        let request = request.header("e2b-sandbox-id", id).header("x-access-token", token);
        let envelope = [&[0][..], &(start.len() as u32).to_be_bytes(), start.as_bytes()].concat();
        let mut stream =
            request.content_type("application/connect+json").send(envelope)?.into_body().into_reader();
        let messages =
            iter::from_fn(|| next_message(&mut stream).ok().map(|message| (began.elapsed(), message)));
        let messages: Vec<_> = messages.filter(|(_, message)| message["event"]["start"].is_null()).collect();
        self.agent.delete(format!("{}/sandboxes/{id}", self.url)).header("x-api-key", &self.key).call()?;

        match messages.iter().find_map(|(_, message)| message["event"]["end"]["exitCode"].as_i64()) {
            Some(0) => {
                Ok(Sample::time(messages[0].0, &[("create", created), ("command", messages[0].0 - created)]))
            }
            Some(code) => Err(Error::Command(argv.join(" "), code as u8)),
            None => Err(Error::Server(
                messages.last().map(|(_, message)| message.to_string()).unwrap_or_default(),
            )),
        }
    }

    fn await_pool(&self) -> Result<(), Error> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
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
