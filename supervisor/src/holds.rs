//! Tells the operator and the clients that the guest is held: that it waits for room, for a download or for its cluster.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use thawbox_audit::Source;
use thawbox_vmm_client::Hold;

use crate::agent::Agent;
use crate::audit::{ALERT, AuditSink};

/// Raises an alert for each hold, but for each kind at most one in an `interval`.
pub async fn raise_alerts(agent: &Agent, audit: &Arc<AuditSink>, interval: Duration) -> Infallible {
    let holds = &agent.vm.monitor.holds;
    tokio::select! {
        never = alert_on(&holds.disk, audit, Source::Monitor, "host_disk", interval) => never,
        never = alert_on(&holds.memory, audit, Source::Supervisor, "snapshot_store", interval) => never,
        never = alert_on(&holds.fence, audit, Source::Supervisor, "fenced", interval) => never,
    }
}

async fn alert_on(
    hold: &Hold,
    audit: &Arc<AuditSink>,
    source: Source,
    kind: &str,
    interval: Duration,
) -> Infallible {
    loop {
        audit.alert(source, kind, &hold.begun().await);
        hold.ended().await;
        // A disk that is nearly full can be held many times a second.
        tokio::time::sleep(interval).await;
    }
}

/// The notice for a client that connects during a hold, and so has missed the alert.
pub fn notice(agent: &Agent) -> Option<String> {
    agent.vm.monitor.holds.cause().map(|cause| format!("{ALERT}{cause}"))
}
