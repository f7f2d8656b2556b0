//! `create --foreground`: one sandbox as one process, for a service manager to supervise.

use sd_notify::NotifyState;
use serde_json::json;
use thawbox_api::Cause;
use thawbox_sandbox::{Config, Error, Host, OnExpiry, Sandbox};
use thawbox_supervisor::{StartReport, Supervisor};

use crate::run::{await_end, supervisor_of};
use crate::signals::Signals;
use crate::stdio::{print_line, say};

pub async fn foreground(host: &Host, config: &Config) -> anyhow::Result<u8> {
    let mut signals = Signals::catch()?;
    let sandbox = match signals.interrupt(host.start(config)).await {
        Ok(started) => started?,
        Err(status) => return Ok(status),
    };
    let supervisor = supervisor_of(&sandbox)?;
    announce(&sandbox, &supervisor.start_report).await?;
    let mut action = OnExpiry::Remove;
    if signals.interrupt(sandbox.ended()).await.is_err() {
        notify(NotifyState::Stopping);
        action = config.on_expiry.unwrap_or(action);
    }
    let stopping = async {
        // Even after its end, this fails if the sandbox was to be removed, and is paused for its unsent writes.
        let stopped = supervisor.shut_down(action, Cause::Terminated).await;
        let status = conclude(supervisor).await?;
        Ok(stopped.map(|()| status)?)
    };
    await_end(supervisor, &mut signals, stopping).await.unwrap_or_else(Ok)
}

async fn announce(sandbox: &Sandbox, start: &StartReport) -> anyhow::Result<()> {
    let config = sandbox.config().await?;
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
    print_line(&thawbox_audit::json::to_line(&line))?;
    notify(NotifyState::Ready);
    Ok(())
}

fn notify(state: NotifyState) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        say(&format!("cannot reach the service manager at NOTIFY_SOCKET: {cause}"));
    }
}

/// Waits until the VM is gone and every client has its answer, and says why the sandbox has ended.
async fn conclude(supervisor: &Supervisor) -> anyhow::Result<u8> {
    supervisor.finished().await;
    let reason = supervisor.ended().await;
    let news = Error::Stopped(supervisor.id().into(), reason.to_string());
    if reason.is_crash() {
        return Err(news.into());
    }
    say(&news.to_string());
    Ok(0)
}
