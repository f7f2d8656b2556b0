//! `logs`: what a sandbox's commands have printed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use thawbox_audit::Record;
use thawbox_sandbox::{Error, Event, Host, ProcessInfo, Sandbox, State, Stream, printable};
use tokio::task::JoinSet;

use crate::stdio::{self, say};

/// How often a follower looks for new commands.
const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct LogsOptions {
    /// A sandbox's id or name, even if it is gone
    id: String,
    /// Only this command, as `ps` lists it
    pid: Option<u32>,
    /// Go on until that command ends, or else until the sandbox stops
    #[arg(short, long)]
    follow: bool,
}

pub async fn logs(host: &Host, LogsOptions { id, pid, follow }: LogsOptions) -> anyhow::Result<()> {
    let follows = match host.inspect(&id).await {
        Err(Error::NotFound(..)) => return show_recorded(host, &id, pid),
        found => follow && found?.0.state != State::Paused,
    };
    let sandbox = host.open_for_reading(&id).await?;
    let mut commands = sandbox.processes().await?;
    commands.retain(|command| pid.is_none_or(|pid| pid == command.pid));
    if let (Some(pid), []) = (pid, &commands[..]) {
        return Err(Error::NoSuchCommand(format!("no command has the id {pid}")).into());
    }
    let mut followers = JoinSet::new();
    let mut seen = BTreeSet::new();
    let shown = async {
        loop {
            for command in commands.iter().filter(|command| seen.insert(command.pid)) {
                show(&sandbox, command, follows.then_some(&mut followers)).await?;
            }
            if !follows || pid.is_some() {
                return followers.join_all().await.into_iter().collect();
            }
            tokio::time::sleep(POLL).await;
            while let Some(outcome) = followers.try_join_next() {
                outcome.expect("it does not panic")?;
            }
            commands = sandbox.processes().await?;
        }
    };
    match shown.await {
        Err(stop @ (Error::Paused(_) | Error::Stopped(..))) if follows => say(&stop.to_string()),
        Err(Error::System(action, cause)) => {
            return Err(anyhow::Error::new(cause).context(format!("cannot {action}")));
        }
        shown => shown?,
    }
    Ok(())
}

/// With `followers`, a command that is running is left to a task.
async fn show(
    sandbox: &Sandbox,
    command: &ProcessInfo,
    followers: Option<&mut JoinSet<Result<(), Error>>>,
) -> Result<(), Error> {
    announce(command.pid.into(), &command.argv.join(" "));
    if command.exit.is_none() && followers.is_none() {
        if !sandbox.as_ref().replay(command.pid, print).await? {
            say(
                "this guest is from an earlier release, and shows a running command's output only to `logs --follow`",
            );
        }
        return Ok(());
    }
    let mut process = match sandbox.attach(command.pid).await {
        // Later commands have taken its place.
        Err(Error::NoSuchCommand(_)) => return Ok(()),
        process => process?,
    };
    let to_the_end = async move {
        loop {
            match process.next().await? {
                Event::Exited(_) => return Ok(()),
                event => print(event).map_err(|cause| Error::System("write the command's output", cause))?,
            }
        }
    };
    let Some(followers) = followers.filter(|_| command.exit.is_none()) else { return to_the_end.await };
    followers.spawn(to_the_end);
    Ok(())
}

/// The audit log has the beginning of each command's output.
fn show_recorded(host: &Host, id: &str, wanted: Option<u32>) -> anyhow::Result<()> {
    let mut log = host.audit(id)?;
    let mut command_lines = BTreeMap::new();
    let mut has_shown = false;
    while let Some(line) = log.next_line()? {
        let Ok(Record { seq, event, details, .. }) = serde_json::from_str(&line) else { continue };
        let number = |key: &str| details.get(key).and_then(|value| value.as_u64()).unwrap_or_default();
        if event == "command" {
            let argv = details.get("argv").and_then(|argv| argv.as_array()).into_iter().flatten();
            command_lines.insert(seq, Vec::from_iter(argv.filter_map(|part| part.as_str())).join(" "));
        }
        if event != "exit" || wanted.is_some_and(|pid| u64::from(pid) != number("pid")) {
            continue;
        }
        has_shown = true;
        announce(number("pid"), &command_lines.remove(&number("command")).unwrap_or_default());
        for (stream, name) in [(Stream::Stdout, "stdout"), (Stream::Stderr, "stderr")] {
            let text = details.get(name).and_then(|text| text.as_str()).unwrap_or_default();
            stdio::write_blocking(stream, text.as_bytes())?;
            let total = number(&format!("{name}_bytes"));
            if total > text.len() as u64 {
                say(&format!(
                    "the sandbox is gone, and its audit log has only that much of {total} bytes of {name}"
                ));
            }
        }
    }
    if let Some(pid) = wanted.filter(|_| !has_shown) {
        bail!("the audit log has no command {pid}: `thawbox logs {id}` shows all that it has");
    }
    Ok(())
}

fn announce(pid: u64, command_line: &str) {
    say(&format!("command {pid}: {}", printable(command_line)));
}

fn print(event: Event) -> io::Result<()> {
    match event {
        Event::Output(stream, bytes) => return stdio::write_blocking(stream, &bytes),
        Event::Dropped(_, count) => say(&format!("{count} earlier bytes are no longer kept")),
        _ => {}
    }
    Ok(())
}
