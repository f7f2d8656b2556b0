//! `create --foreground`: one sandbox as one process, for a service manager to supervise.

use anyhow::Context;
use sd_notify::NotifyState;
use serde_json::json;
use thawbox_sandbox::{Config, Error, Host, OnExpiry, Sandbox};

use crate::signals::Signals;
use crate::stdio::{print_line, say};

pub async fn foreground(host: &Host, config: &Config) -> anyhow::Result<u8> {
    let mut signals = Signals::catch()?;
    let sandbox = match signals.interrupt(host.start(config)).await {
        Ok(started) => started?,
        Err(status) => return Ok(status),
    };
    announce(&sandbox).await?;
    if signals.interrupt(sandbox.ended()).await.is_ok() {
        return conclude(&sandbox).await;
    }
    notify(NotifyState::Stopping);
    let stopping = stop(&sandbox, config.on_expiry == Some(OnExpiry::Pause));
    signals.interrupt(stopping).await.unwrap_or_else(Ok)
}

async fn announce(sandbox: &Sandbox) -> anyhow::Result<()> {
    let (config, start) = (sandbox.config().await?, sandbox.start().context("the sandbox is not ours")?);
    let ports = config
        .network
        .ports
        .iter()
        .map(|port| json!({ "address": port.host.ip(), "host": port.host.port(), "guest": port.guest }));
    let line = json!({
        "id": sandbox.id(),
        "name": config.name,
        "pid": std::process::id(),
        "ports": ports.collect::<Vec<_>>(),
        "start": if start.cold { "cold" } else { "warm" },
        "memory_backend": start.memory_backend,
        "accel": start.accel,
    });
    print_line(&line.to_string())?;
    notify(NotifyState::Ready);
    Ok(())
}

fn notify(state: NotifyState) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        say(&format!("cannot reach the service manager at NOTIFY_SOCKET: {cause}"));
    }
}

/// Ends the sandbox because this process has been told to end.
async fn stop(sandbox: &Sandbox, keep: bool) -> anyhow::Result<u8> {
    let stopped = if keep { sandbox.pause().await } else { sandbox.remove().await };
    if !sandbox.has_ended() {
        // It cannot outlive this process, but its open files can still reach S3.
        sandbox.remove().await?;
        let failure = "the sandbox is removed, because it could not be paused";
        return if keep { stopped.map(|()| 0).context(failure) } else { Ok(0) };
    }
    let status = conclude(sandbox).await?;
    // A pause fails if a client has ended the sandbox first, and a removal only if files were lost.
    Ok(if keep { status } else { stopped.map(|()| status)? })
}

/// Waits until the VM is gone and every client has its answer, and says why the sandbox has ended.
async fn conclude(sandbox: &Sandbox) -> anyhow::Result<u8> {
    sandbox.finished().await;
    let news = Error::Stopped(sandbox.id().into(), sandbox.ended().await);
    if sandbox.has_crashed() {
        return Err(news.into());
    }
    say(&news.to_string());
    Ok(0)
}
