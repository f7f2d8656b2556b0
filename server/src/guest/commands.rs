//! Commands and terminals.

use std::collections::BTreeMap;
use std::sync::Mutex;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use thawbox_sandbox::{Command, Event, Exit, Process, Reason, Scope, Stream, TerminalSize};

use super::Guest;
use super::rpc::{Answer, Call, Failure, Sink, Unary, out_of_time};
use crate::error::Refusal;
use crate::lock;

const MAX_KNOWN: usize = 256;
/// Of a command that is longer, listings give what the guest remembers.
const MAX_KEPT_BYTES: usize = 16 << 10;
const MAX_TAG: usize = 256;

/// The commands that were started here, until a client has been told of their end.
pub type Commands = Mutex<BTreeMap<u32, Known>>;

pub struct Known {
    config: Option<Config>,
    tag: Option<String>,
    pub takes_input: bool,
    /// How much of stdout and of stderr has gone to a client.
    delivered: [u64; 2],
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct About {
    pub process: Selector,
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Guest {
    pub(super) fn pid(&self, selector: &Selector) -> Result<u32, Refusal> {
        match selector {
            Selector::Pid(pid) => Ok(*pid),
            Selector::Tag(tag) => {
                let commands = lock(&self.member.commands);
                let tagged = commands.iter().rfind(|(_, known)| known.tag.as_ref() == Some(tag));
                tagged.map(|(pid, _)| *pid).ok_or_else(|| Refusal::missing("a process with the tag", tag))
            }
        }
    }

    /// To E2B's clients, a command that has ended is gone.
    pub(super) async fn running_pid(&self, selector: &Selector) -> Result<u32, Refusal> {
        let (pid, commands) = (self.pid(selector)?, self.live.sandbox.processes().await?);
        let runs = commands.iter().any(|command| command.pid == pid && command.exit.is_none());
        runs.then_some(pid)
            .ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("process with pid {pid} not found")))
    }
}

pub(super) async fn start(guest: Guest, Call(wanted, mut outlet): Call<Start>) -> Response {
    // The guest enforces the limit, also after the client has left.
    let (Start { process: config, pty, tag, stdin }, limit) = (wanted, outlet.limit.take());
    outlet.answer(guest, keepalive(), async move |guest, sink| {
        if tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
            return Err(Refusal::invalid(format!("a tag can have at most {MAX_TAG} bytes")).into());
        }
        let (takes_input, template) =
            (pty.is_some() || stdin != Some(false), guest.member.record().template.clone());
        let usual =
            [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &guest.member.id), ("E2B_TEMPLATE_ID", &template)];
        let variables = usual.into_iter().chain(config.envs.iter().map(|(name, value)| (&**name, &**value)));
        let command = Command::new([&config.cmd].into_iter().chain(&config.args));
        let mut command = variables.fold(command, |command, (name, value)| command.env(name, value));
        command = config
            .cwd
            .iter()
            .filter(|folder| !folder.is_empty())
            .map(|folder| from_home(folder))
            .fold(command, Command::dir);
        command = guest.user.iter().fold(command, Command::user);
        command = pty.into_iter().map(Into::into).fold(command, Command::terminal);
        command = limit.into_iter().fold(command, Command::timeout);
        let process = guest.live.sandbox.exec(&if takes_input { command.stdin() } else { command }).await?;

        let config = Some(config).filter(|config| json!(config).to_string().len() <= MAX_KEPT_BYTES);
        remember(&guest, process.pid(), Known { config, tag, takes_input, delivered: [0; 2] }).await;
        follow(&guest, process, [0; 2], &sink).await
    })
}

/// When there are too many, those that have ended unheard go first.
async fn remember(guest: &Guest, pid: u32, known: Known) {
    let is_full = lock(&guest.member.commands).len() >= MAX_KNOWN;
    let listed = if is_full { guest.live.sandbox.processes().await.ok() } else { None };
    let mut commands = lock(&guest.member.commands);
    if let Some(listed) = listed {
        let newest = listed.iter().map(|command| command.pid).max();
        commands.retain(|pid, _| Some(*pid) > newest || listed.iter().any(|command| command.pid == *pid));
    }
    if commands.len() >= MAX_KNOWN {
        commands.pop_first();
    }
    commands.insert(pid, known);
}

/// A relative folder starts from the user's home, or from the image's working folder.
fn from_home(folder: &str) -> &str {
    if folder == "~" {
        "."
    } else {
        folder.strip_prefix("~/").map_or(folder, |rest| rest.trim_start_matches('/'))
    }
}

/// It takes up where the last client left off, so nothing is lost or repeated between the two.
pub(super) async fn connect(guest: Guest, Call(About { process }, outlet): Call<About>) -> Response {
    outlet.answer(guest, keepalive(), async move |guest, sink| {
        let pid = guest.pid(&process)?;
        let delivered = lock(&guest.member.commands).get(&pid).map(|known| known.delivered);
        if delivered.is_none() {
            guest.running_pid(&process).await?;
        }
        let offsets = delivered.unwrap_or_default();
        follow(&guest, guest.live.sandbox.attach_from(pid, offsets).await?, offsets, &sink).await
    })
}

async fn follow(
    guest: &Guest,
    mut process: Process,
    mut offsets: [u64; 2],
    sink: &Sink,
) -> Result<(), Failure> {
    let (pid, is_on_terminal) = (process.pid(), process.is_on_terminal());
    let name = |stream| match stream {
        _ if is_on_terminal => "pty",
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
    };
    sink.send(&json!({ "event": { "start": { "pid": pid } } })).await;
    let exit = loop {
        let (stream, count, shown_on, bytes) = match process.next().await? {
            Event::Output(stream, bytes) => (stream, bytes.len() as u64, stream, bytes),
            Event::Dropped(stream, count) => {
                let notice = format!(
                    "\r\n[thawbox: {count} bytes of {} were dropped while nobody read them]\r\n",
                    name(stream)
                );
                (stream, count, Stream::Stderr, notice.into_bytes())
            }
            Event::Exited(exit) => break exit,
            _ => continue,
        };
        sink.send(&json!({ "event": { "data": { name(shown_on): BASE64_STANDARD.encode(bytes) } } })).await;
        let index = stream as usize;
        offsets[index] = offsets[index].saturating_add(count);
        if let Some(known) = lock(&guest.member.commands).get_mut(&pid) {
            known.delivered[index] = known.delivered[index].max(offsets[index]);
        }
    };
    lock(&guest.member.commands).remove(&pid);
    if exit.reason == Reason::Timeout {
        return Err(out_of_time());
    }
    sink.send(&json!({ "event": { "end": ending(exit) } })).await;
    Ok(())
}

/// As Go words it, since that is what clients have seen so far.
fn ending(Exit { code, reason, .. }: Exit) -> Value {
    let (shown, status) = match (reason, code.saturating_sub(128)) {
        (Reason::Signal, 9) => (-1, "signal: killed".into()),
        (Reason::Signal, 15) => (-1, "signal: terminated".into()),
        (Reason::Signal, number) => (-1, format!("signal: {number}")),
        (Reason::Oom, _) => (code.into(), format!("exit status {code}: out of memory")),
        _ => (i32::from(code), format!("exit status {code}")),
    };
    let mut end = json!({ "exitCode": shown, "exited": shown >= 0, "status": status });
    if code != 0 {
        end["error"] = json!(status);
    }
    end
}

fn keepalive() -> Value {
    json!({ "event": { "keepalive": {} } })
}

pub(super) async fn list(guest: Guest, _: Unary<IgnoredAny>) -> Answer {
    let running = guest.live.sandbox.processes().await?.into_iter().filter(|command| command.exit.is_none());
    let commands = lock(&guest.member.commands);
    let describe = |command: thawbox_sandbox::ProcessInfo| {
        let (known, mut argv) = (commands.get(&command.pid), command.argv.into_iter());
        let remembered =
            || Config { cmd: argv.next().unwrap_or_default(), args: argv.collect(), ..Config::default() };
        let mut view = json!({ "pid": command.pid, "config": known.and_then(|known| known.config.clone()).unwrap_or_else(remembered) });
        known.and_then(|known| known.tag.as_ref()).into_iter().for_each(|tag| view["tag"] = json!(tag));
        view
    };
    Ok(Json(json!({ "processes": running.map(describe).collect::<Vec<_>>() })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendSignal {
    process: Selector,
    signal: Value,
}

pub(super) async fn signal(guest: Guest, Unary(SendSignal { process, signal }): Unary<SendSignal>) -> Answer {
    let known = [("SIGNAL_SIGKILL", 9_u8), ("SIGNAL_SIGTERM", 15)]
        .into_iter()
        .find(|(name, number)| signal == *name || signal == *number);
    let (_, number) =
        known.ok_or_else(|| Refusal::invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL"))?;
    guest.live.sandbox.controls(guest.running_pid(&process).await?).signal(number, Scope::Group).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Update {
    process: Selector,
    pty: Option<Terminal>,
}

pub(super) async fn update(guest: Guest, Unary(Update { process, pty }): Unary<Update>) -> Answer {
    let controls = guest.live.sandbox.controls(guest.running_pid(&process).await?);
    if let Some(terminal) = pty {
        controls.resize(terminal.into()).await?;
    }
    Ok(Json(json!({})))
}
