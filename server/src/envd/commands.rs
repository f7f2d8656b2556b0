//! Commands and terminals.

use std::time::Instant;

use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use thawbox_api::{Command, Exit, ProcessInfo, Reason};
use thawbox_client::{Event, Process};
use thawbox_guest_protocol::agent::{SPARE_DESCENDANTS, Scope, Stream, TerminalSize};

use super::Guest;
use super::rpc::{Answer, Call, Failure, Sink, Unary, out_of_time};
use crate::error::ApiError;
use crate::json::{Json, json_list};
use crate::sandboxes::commands::{CommandMeta, ProcessConfig};

const MAX_REMEMBERED: usize = 256;
/// Of a command that is longer, listings give what the guest remembers.
const MAX_KEPT_BYTES: usize = 16 << 10;
const MAX_TAG: usize = 256;
/// What the copies of an argument or a variable take in memory, besides its text.
const STRING_OVERHEAD: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    process: ProcessConfig,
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
pub struct ProcessRef {
    pub process: Selector,
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Guest {
    pub(super) fn pid(&self, selector: &Selector) -> Result<u32, ApiError> {
        match selector {
            Selector::Pid(pid) => Ok(*pid),
            Selector::Tag(tag) => self
                .sandbox
                .commands
                .find_tag(tag)
                .ok_or_else(|| ApiError::missing("a process with the tag", tag)),
        }
    }

    /// The guest chooses how large the list is, so each sandbox fetches one at a time.
    async fn processes(&self) -> Result<Vec<ProcessInfo>, ApiError> {
        let _lock = self.running.process_listing.lock().await;
        Ok(self.running.client.processes().await?)
    }

    /// To E2B's clients, a command that has ended is gone.
    pub(super) async fn running_pid(&self, selector: &Selector) -> Result<u32, ApiError> {
        let pid = self.pid(selector)?;
        let commands = self.processes().await?;
        let runs = commands.iter().any(|command| command.pid == pid && command.exit.is_none());
        runs.then_some(pid)
            .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, format!("process with pid {pid} not found")))
    }
}

pub(super) async fn start(guest: Guest, Call(wanted, mut responder): Call<Start>) -> Response {
    let Start { process: config, pty, tag, stdin } = wanted;
    // The guest enforces the limit, also after the client has left.
    let limit = responder.limit.take();
    responder.answer(guest, keepalive(), async move |guest, sink| {
        if tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
            return Err(ApiError::invalid(format!("a tag can have at most {MAX_TAG} bytes")).into());
        }
        guest.memory.grow((config.args.len() + config.envs.len()) * STRING_OVERHEAD)?;
        let takes_input = pty.is_some() || stdin != Some(false);
        let mut command = command_of(&guest, &config);
        if let Some(terminal) = pty {
            command = command.terminal(terminal.into());
        }
        if let Some(limit) = limit {
            // As at E2B, a server that the command has started lives on.
            command = command.timeout(limit).env(SPARE_DESCENDANTS, "1");
        }
        if takes_input {
            command = command.stdin();
        }
        let began = Instant::now();
        let process = guest.running.client.exec(&command).await?;

        let config = Some(config).filter(|config| json!(config).to_string().len() <= MAX_KEPT_BYTES);
        guest
            .sandbox
            .commands
            .insert(process.pid(), &CommandMeta { config, tag, takes_input, delivered: [0; 2] });
        forget_excess(&guest).await;
        follow(&guest, process, [0; 2], began, &sink).await
    })
}

fn command_of(guest: &Guest, config: &ProcessConfig) -> Command {
    let mut command = Command::new([&config.cmd].into_iter().chain(&config.args))
        .env("E2B_SANDBOX", "true")
        .env("E2B_SANDBOX_ID", &guest.sandbox.id)
        .env("E2B_TEMPLATE_ID", &guest.sandbox.record().template);
    for (name, value) in &config.envs {
        command = command.env(name, value);
    }
    if let Some(folder) = config.cwd.as_deref().filter(|folder| !folder.is_empty()) {
        command = command.dir(from_home(folder));
    }
    if let Some(user) = &guest.user {
        command = command.user(user);
    }
    command
}

/// The commands that the guest has forgotten go first, and then the oldest.
async fn forget_excess(guest: &Guest) {
    let commands = &guest.sandbox.commands;
    let pids = commands.pids();
    if pids.len() <= MAX_REMEMBERED {
        return;
    }
    let listed = guest.processes().await.ok();
    let is_forgotten =
        |pid: &u32| listed.as_ref().is_some_and(|all| all.iter().all(|command| command.pid != *pid));
    let (forgotten, kept): (Vec<u32>, _) = pids.into_iter().partition(is_forgotten);
    for pid in forgotten.iter().chain(kept.iter().rev().skip(MAX_REMEMBERED)) {
        commands.remove(*pid);
    }
}

/// A relative folder starts from the user's home, or from the image's working folder.
fn from_home(folder: &str) -> &str {
    if folder == "~" {
        "."
    } else {
        folder.strip_prefix("~/").map_or(folder, |rest| rest.trim_start_matches('/'))
    }
}

/// Takes up where the last client left off, so nothing is lost or repeated between the two.
pub(super) async fn connect(
    guest: Guest,
    Call(ProcessRef { process }, responder): Call<ProcessRef>,
) -> Response {
    responder.answer(guest, keepalive(), async move |guest, sink| {
        let pid = guest.pid(&process)?;
        let delivered = guest.sandbox.commands.get(pid).map(|command| command.delivered);
        if delivered.is_none() {
            guest.running_pid(&process).await?;
        }
        let offsets = delivered.unwrap_or_default();
        follow(&guest, guest.running.client.attach(pid, offsets).await?, offsets, Instant::now(), &sink).await
    })
}

async fn follow(
    guest: &Guest,
    mut process: Process,
    mut offsets: [u64; 2],
    began: Instant,
    sink: &Sink,
) -> Result<(), Failure> {
    let pid = process.pid();
    let is_on_terminal = process.is_on_terminal();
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
        let index = stream as usize;
        offsets[index] = offsets[index].saturating_add(count);
        let sandbox = guest.sandbox.clone();
        let message = json!({ "event": { "data": { name(shown_on): BASE64_STANDARD.encode(bytes) } } });
        sink.send_then(&message, move || sandbox.commands.note_delivered(pid, index, offsets[index])).await;
    };
    let explanation = explain(guest, exit, began).await;
    if !explanation.is_empty() {
        let text = if is_on_terminal { explanation.replace('\n', "\r\n") } else { explanation };
        sink.send(&json!({ "event": { "data": { name(Stream::Stderr): BASE64_STANDARD.encode(text) } } }))
            .await;
    }
    let sandbox = guest.sandbox.clone();
    let forget = move || sandbox.commands.remove(pid);
    if exit.reason == Reason::Timeout {
        forget();
        return Err(out_of_time());
    }
    sink.send_then(&json!({ "event": { "end": ending(exit) } }), forget).await;
    Ok(())
}

/// Last lines for the stderr of a command that has failed, since that is what the SDKs put in their errors.
async fn explain(guest: &Guest, exit: Exit, began: Instant) -> String {
    let mut lines = String::new();
    if exit.code == 0 {
        return lines;
    }
    if exit.oom_kills > 0 {
        lines += &format!(
            "thawbox: the sandbox ran out of memory, and killed {} of the command's processes\n",
            exit.oom_kills
        );
    }
    for destination in guest.running.client.blocked_since(began).await.unwrap_or_default() {
        lines += &format!("thawbox: the sandbox's network rules blocked {destination}\n");
    }
    lines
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

pub(super) async fn list(guest: Guest, _: Unary<IgnoredAny>) -> Result<Response, Failure> {
    let mut running = guest.processes().await?;
    running.retain(|command| command.exit.is_none());
    let texts = running.iter().flat_map(|command| command.argv.iter().chain([&command.user]));
    let text_bytes: usize = texts.map(|text| size_of::<String>() + text.len()).sum();
    guest.memory.grow(running.capacity() * size_of::<ProcessInfo>() + text_bytes)?;
    let describe = move |command: ProcessInfo| {
        let CommandMeta { config, tag, .. } = guest.sandbox.commands.get(command.pid).unwrap_or_default();
        let mut argv = command.argv.into_iter();
        let cmd = argv.next().unwrap_or_default();
        let config =
            config.unwrap_or_else(|| ProcessConfig { cmd, args: argv.collect(), ..Default::default() });
        let mut view = json!({ "pid": command.pid, "config": config });
        if let Some(tag) = tag {
            view["tag"] = json!(tag);
        }
        view
    };
    Ok(json_list("processes", running.into_iter().map(describe)))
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
        known.ok_or_else(|| ApiError::invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL"))?;
    guest.running.client.controls(guest.running_pid(&process).await?).signal(number, Scope::Group).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Update {
    process: Selector,
    pty: Option<Terminal>,
}

pub(super) async fn update(guest: Guest, Unary(Update { process, pty }): Unary<Update>) -> Answer {
    let controls = guest.running.client.controls(guest.running_pid(&process).await?);
    if let Some(terminal) = pty {
        controls.resize(terminal.into()).await?;
    }
    Ok(Json(json!({})))
}
