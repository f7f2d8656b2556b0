//! Serves one connection of the control socket.

use std::io;
use std::sync::Arc;

use serde_json::json;
use thawbox_api::config::{Egress, Narrow};
use thawbox_api::control::{ControlRequest, ControlResponse, LeaseChange, VERSION};
use thawbox_api::error::system_error;
use thawbox_api::{Cause, Costs, Error};
use thawbox_guest_protocol::agent::{Op, Reply};
use thawbox_protocol::message;
use thawbox_protocol::message::asynchronous::{receive_body, send};
use thawbox_protocol::monitor::Counters;
use thawbox_vmm_client::SaveKind;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::instance::Instance;
use crate::lifecycle::Lifecycle;
use crate::{expiry, holds, relay};

/// An error only means that the client has gone.
pub async fn serve(lifecycle: &Arc<Lifecycle<Instance>>, mut client: UnixStream) -> io::Result<()> {
    let Ok((VERSION, request)) = message::decode::<(u16, ControlRequest)>(&receive_body(&mut client).await?)
    else {
        let refusal = "the sandbox was started by an older thawbox, which cannot do that";
        return send(&mut client, &ControlResponse::Failed(refusal.into())).await;
    };
    let instance = &lifecycle.guest;
    let _use = request.extends_lease().then(|| instance.lease.start_use());
    let outcome = match request {
        ControlRequest::Watch => return watch(lifecycle, client).await,
        ControlRequest::WatchTotals => return watch_totals(lifecycle, client).await,
        // A flush involves the gateway too, so the supervisor does it, and replies in the agent's place.
        ControlRequest::Agent(Op::Flush) => match instance.s3.flush().await {
            Ok(()) => {
                return send(&mut client, &ControlResponse::Done)
                    .await
                    .and(send(&mut client, &Reply::Done).await);
            }
            Err(files) => Err(Error::NotFlushed(files)),
        },
        ControlRequest::Agent(op) => match relay::open(lifecycle, op).await {
            Ok(relay) => return relay.run(lifecycle, client).await,
            Err(error) => Err(error),
        },
        request => answer(lifecycle, request).await,
    };
    let response = outcome.unwrap_or_else(|error| {
        // Once a sandbox has ended, whatever else fails does so for that reason. But lost files must be named.
        let error = match (error, lifecycle.check_running()) {
            (error @ Error::NotFlushed(_), _) | (error, Ok(())) | (_, Err(error)) => error,
        };
        tracing::debug!(%error, "a request has failed");
        ControlResponse::Error((&error).into())
    });
    send(&mut client, &response).await
}

async fn answer(
    lifecycle: &Arc<Lifecycle<Instance>>,
    request: ControlRequest,
) -> Result<ControlResponse, Error> {
    let Instance { agent, audit, lease, metrics, network, s3, .. } = &lifecycle.guest;
    match request {
        ControlRequest::Stats => {
            return Ok(ControlResponse::Stats(json!(metrics.stats().await?).to_string()));
        }
        ControlRequest::Samples => return metrics.samples().await.map(ControlResponse::Samples),
        ControlRequest::AuditHead => return Ok(ControlResponse::AuditHead(audit.log().head())),
        ControlRequest::Save => return save(lifecycle, SaveKind::Snapshot).await,
        ControlRequest::SaveForFork => return save(lifecycle, SaveKind::Fork).await,
        ControlRequest::SaveDisk => return save(lifecycle, SaveKind::Disk).await,
        ControlRequest::Blocked => return Ok(ControlResponse::Blocked(audit.blocked.list())),
        ControlRequest::Config => {
            let json = serde_json::to_string(&network.config()).map_err(system_error("pass on the settings"));
            return json.map(ControlResponse::Config);
        }
        ControlRequest::Counters => {
            let _exclusive = lifecycle.exclusive().await;
            return Ok(ControlResponse::Counters(agent.vm.monitor.counters().await?));
        }
        ControlRequest::Costs => {
            let _exclusive = lifecycle.exclusive().await;
            let Counters { exits, page_faults, pager_faults } = agent.vm.monitor.counters().await?;
            let bytes_copied = agent.vm.bytes_copied();
            let last_save_held = agent.last_freeze();
            return Ok(ControlResponse::Costs(Costs {
                exits,
                page_faults,
                pager_faults,
                bytes_copied,
                last_save_held,
            }));
        }
        ControlRequest::Lease(change) => {
            match change {
                LeaseChange::Keep => lifecycle.check_running()?,
                change => lifecycle.when_staying(|| lease.change(change)).await?,
            }
            return Ok(ControlResponse::Lease(lease.remaining()));
        }
        ControlRequest::SetEgress(json) => {
            let egress: Egress = serde_json::from_str(&json).map_err(system_error("read the rules"))?;
            network.set_egress(egress)?;
            finish_rule_change(lifecycle).await?;
        }
        ControlRequest::SetNarrow { deny, except } => {
            let mut narrow = Narrow::default();
            narrow.deny = deny;
            narrow.except = except;
            network.set_narrow(narrow)?;
            finish_rule_change(lifecycle).await?;
        }
        ControlRequest::SetClientSecrets(secrets) => {
            network.set_client_secrets(&secrets)?;
            network.install_ca(agent).await?;
        }
        ControlRequest::OpenPort(port) => {
            let port = network.open_port(port)?;
            return finish_rule_change(lifecycle).await.map(|()| ControlResponse::Port(port));
        }
        ControlRequest::ClosePort(number) => {
            network.close_port(number)?;
            finish_rule_change(lifecycle).await?;
        }
        ControlRequest::Remove => wait_for_vm(lifecycle, lifecycle.remove(Cause::Requested).await).await?,
        ControlRequest::Discard => wait_for_vm(lifecycle, lifecycle.remove(Cause::Discarded).await).await?,
        ControlRequest::RemoveBecause(cause) => wait_for_vm(lifecycle, lifecycle.remove(cause).await).await?,
        ControlRequest::Pause => wait_for_vm(lifecycle, lifecycle.pause(Cause::Requested).await).await?,
        ControlRequest::PauseBecause(cause) => wait_for_vm(lifecycle, lifecycle.pause(cause).await).await?,
        ControlRequest::PauseDisk => wait_for_vm(lifecycle, lifecycle.pause_disk().await).await?,
        ControlRequest::Checkpoint => lifecycle.checkpoint(lease.remaining()).await?,
        ControlRequest::RemoveAfter(pid) => expiry::remove_after(lifecycle, pid),
        ControlRequest::Diagnose => lifecycle.check_running().and_then(|()| agent.check_responsive())?,
        ControlRequest::FetchCredentials => s3.fetch_credentials().await?,
        ControlRequest::Watch | ControlRequest::WatchTotals | ControlRequest::Agent(_) => {
            unreachable!("`serve` keeps their connections")
        }
    }
    Ok(ControlResponse::Done)
}

async fn save(lifecycle: &Lifecycle<Instance>, kind: SaveKind) -> Result<ControlResponse, Error> {
    Ok(ControlResponse::Saved(lifecycle.save(kind).await?.encode()?.into()))
}

/// The new rules or ports apply already. This fails if a pause that was under way may have stored the old ones.
async fn finish_rule_change(lifecycle: &Lifecycle<Instance>) -> Result<(), Error> {
    let Instance { agent, network, .. } = &lifecycle.guest;
    lifecycle.amend_last_pause(|meta| network.update_last_pause(meta)).await?;
    network.install_ca(agent).await
}

/// Holds back the `outcome` of a pause or a removal until the VM is gone, unless the sandbox carries on.
async fn wait_for_vm(lifecycle: &Lifecycle<Instance>, outcome: Result<(), Error>) -> Result<(), Error> {
    if lifecycle.end_reason().is_some() {
        lifecycle.guest.agent.vm.monitor.stopped().await;
    }
    outcome
}

async fn watch_totals(lifecycle: &Lifecycle<Instance>, mut client: UnixStream) -> io::Result<()> {
    let Instance { metrics, spec, .. } = &lifecycle.guest;
    let totals = || ControlResponse::Totals(json!(metrics.totals()).to_string());
    loop {
        send(&mut client, &totals()).await?;
        tokio::select! {
            () = tokio::time::sleep(spec.alerts.interval) => {}
            _ = lifecycle.ended() => return send(&mut client, &totals()).await,
            _ = client.read_u8() => return Ok(()),
        }
    }
}

async fn watch(lifecycle: &Lifecycle<Instance>, mut client: UnixStream) -> io::Result<()> {
    let Instance { agent, audit, lease, .. } = &lifecycle.guest;
    let mut notices = audit.notices.subscribe();
    send(&mut client, &ControlResponse::Status { pid: std::process::id(), lease: lease.remaining() }).await?;
    if let Some(notice) = holds::notice(agent) {
        send(&mut client, &ControlResponse::Notice(notice)).await?;
    }
    loop {
        tokio::select! {
            biased;
            notice = notices.recv() => {
                // A client that is slow to read misses some.
                if let Ok(notice) = notice {
                    send(&mut client, &ControlResponse::Notice(notice)).await?;
                }
            }
            reason = lifecycle.ended() => return send(&mut client, &ControlResponse::EndedBecause(reason)).await,
            _ = client.read_u8() => return Ok(()),
        }
    }
}
