//! `run`.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{CallToolResult, ContentBlock, Tool};
use serde_json::json;
use thawbox_api::exec_limits::MAX_STRING;
use thawbox_sandbox::{Command, Error as SandboxError, Event, Exit, Process, Reason, Sandbox, Scope, Stream};

use super::arguments::{Arguments, invalid_argument};
use super::{tool, with_sandbox};
use crate::Error;
use crate::clip::{Clip, END_BYTES};
use crate::workspace::Workspace;

pub const DEFAULT_SECONDS: f64 = 120.0;
pub const MAX_SECONDS: f64 = 86_400.0;
const SIGKILL: u8 = 9;

struct Script {
    text: String,
    folder: Option<String>,
    timeout: Duration,
}

pub fn describe() -> Tool {
    let description = format!(
        "Run a shell command in the sandbox, and return its exit code, stdout and stderr. Each call has a \
         new shell (bash, or sh if there is none) and an empty stdin, so variables and the working folder do \
         not carry over. A process started with `&` lives on, but what it prints after the call is \
         discarded: redirect it to a file. Of a long stream, the first and last {} KiB are returned.",
        END_BYTES >> 10
    );
    let properties = json!({
        "command": { "type": "string", "description": "The command line or script" },
        "cwd": { "type": "string", "description": "The working folder. The default is the home folder" },
        "timeout": {
            "type": "number",
            "exclusiveMinimum": 0,
            "maximum": MAX_SECONDS,
            "default": DEFAULT_SECONDS,
            "description": "Seconds after which the command and all its descendants are killed",
        },
    });
    tool("run", description, properties, &["command"])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<CallToolResult, Error> {
    let text = arguments.text("command")?;
    let folder = arguments.optional::<String>("cwd")?;
    let seconds = timeout_seconds(&mut arguments)?;
    if text.len() > MAX_STRING {
        let hint = "put the text in a file with write_file";
        return Err(invalid_argument(
            "command",
            format!("it has {} bytes, and at most {MAX_STRING} fit; {hint}", text.len()),
        ));
    }
    if text.contains('\0') {
        return Err(invalid_argument("command", "it can hold no NUL"));
    }
    let folder = folder.filter(|folder| !folder.is_empty());
    let script = Script { text, folder, timeout: Duration::from_secs_f64(seconds) };
    // Dropping the future would leave the command running, so `Script::run` handles cancellation itself.
    let work = |sandbox: Arc<Sandbox>| async move { script.run(&sandbox, cancelled).await };
    let (exit, stdout, stderr) = with_sandbox(workspace, pending(), work).await?;

    let mut text = format!("exit code: {}", exit.code);
    match exit.reason {
        Reason::Timeout => text += &format!(" (killed by its timeout of {seconds} s)"),
        Reason::Signal => text += &format!(" (killed by signal {})", exit.code.saturating_sub(128)),
        Reason::Oom => text += " (the sandbox ran out of memory)",
        _ => {}
    }
    for (name, output) in [("stdout", &stdout), ("stderr", &stderr)] {
        if !output.is_empty() {
            text += &format!("\n--- {name}\n{}", output.strip_suffix('\n').unwrap_or(output));
        }
    }
    let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
    result.is_error = Some(exit.reason == Reason::Timeout);
    result.structured_content =
        Some(json!({ "exit_code": exit.code, "reason": exit.reason, "stdout": stdout, "stderr": stderr }));
    Ok(result)
}

pub fn timeout_seconds(arguments: &mut Arguments) -> Result<f64, Error> {
    let seconds = arguments.optional("timeout")?.unwrap_or(DEFAULT_SECONDS);
    if seconds <= 0.0 || seconds > MAX_SECONDS {
        return Err(invalid_argument(
            "timeout",
            format!("it must be more than 0 and at most {MAX_SECONDS} seconds"),
        ));
    }
    Ok(seconds)
}

impl Script {
    async fn run(
        &self,
        sandbox: &Sandbox,
        cancelled: impl Future<Output = ()>,
    ) -> Result<(Exit, String, String), Error> {
        let mut cancelled = pin!(cancelled);
        tokio::select! {
            biased;
            () = &mut cancelled => return Err(Error::Cancelled),
            () = async {} => {}
        }
        let process = match sandbox.exec(&self.command("bash")).await {
            Err(SandboxError::ProgramNotFound(_)) => sandbox.exec(&self.command("sh")).await?,
            process => process?,
        };
        let controls = process.controls();
        tokio::select! {
            collected = collect(process) => collected,
            () = cancelled => {
                controls.signal(SIGKILL, Scope::Tree).await?;
                Err(Error::Cancelled)
            }
        }
    }

    fn command(&self, shell: &str) -> Command {
        let command = Command::new([shell, "-c", "--", &self.text]).timeout(self.timeout);
        match &self.folder {
            Some(folder) => command.dir(folder),
            None => command,
        }
    }
}

async fn collect(mut process: Process) -> Result<(Exit, String, String), Error> {
    let mut stdout = Clip::default();
    let mut stderr = Clip::default();
    loop {
        match process.next().await? {
            Event::Output(Stream::Stdout, bytes) => stdout.push(&bytes),
            Event::Output(Stream::Stderr, bytes) => stderr.push(&bytes),
            Event::Exited(exit) => return Ok((exit, stdout.into_text(), stderr.into_text())),
            _ => {}
        }
    }
}
