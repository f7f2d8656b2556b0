//! Sandboxes, as E2B's clients expect them.

use serde_json::{Value, json};

use crate::error::CRASH_REASON;
use crate::http::PublicOrigin;
use crate::sandboxes::ManagedSandbox;
use crate::time::{UnixMillis, rfc3339};

/// Clients choose by this version which features of a sandbox to use.
pub const AGENT_VERSION: &str = "0.6.4";

/// What stands for the value of a header in `network.rules`.
pub const REDACTED: &str = "[redacted]";

/// What a client needs to use a sandbox.
pub fn access(sandbox: &ManagedSandbox, origin: &PublicOrigin) -> Value {
    let mut view = basics(sandbox);
    let record = sandbox.record();
    view["envdAccessToken"] = json!(record.access_token);
    view["trafficAccessToken"] = json!(record.traffic_token);
    view["domain"] = json!(*origin.domain);
    view
}

/// Null, unless it has gone back to its last pause, and has not been paused again since.
pub fn rollback(sandbox: &ManagedSandbox) -> Value {
    let view = |rollback: thawbox_api::Rollback| json!({ "paused_at": rollback.paused_at, "noticed_at": rollback.noticed_at, "reason": CRASH_REASON });
    sandbox.rollback().map_or(Value::Null, view)
}

/// When a running sandbox will stop, if that is known.
pub async fn end(sandbox: &ManagedSandbox) -> Option<UnixMillis> {
    let is_fixed = sandbox.record().timeout.is_some();
    sandbox.running()?.end(is_fixed).await
}

fn basics(sandbox: &ManagedSandbox) -> Value {
    let rollback = rollback(sandbox);
    let record = sandbox.record();
    json!({
        "sandboxID": sandbox.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "thawbox",
        "envdVersion": AGENT_VERSION,
        "cpuCount": record.size.0,
        "memoryMB": record.size.1 >> 20,
        "diskSizeMB": record.size.2 >> 20,
        "rollback": rollback,
    })
}

/// A line of a listing.
pub async fn summary(sandbox: &ManagedSandbox) -> Value {
    let end = end(sandbox).await.unwrap_or(UnixMillis::MAX);
    let pause = sandbox.pause();
    let mut view = basics(sandbox);
    view["state"] = json!(if pause.is_some() { "paused" } else { "running" });
    if let Some(pause) = &pause {
        view["pauseMode"] = json!(if pause.is_disk_only { "filesystem" } else { "full" });
    }
    view["endAt"] = json!(rfc3339(pause.map_or(end, |pause| pause.stopped)));
    view["expiresAt"] = json!(sandbox.expiry().map(rfc3339));
    let record = sandbox.record();
    view["startedAt"] = json!(rfc3339(record.started));
    view["pausedRetentionSeconds"] = json!(record.retention);
    view["metadata"] = json!(record.metadata);
    let mounts = record.request.volumes.iter().map(|mount| json!({ "name": mount.name, "path": mount.path }));
    view["volumeMounts"] = mounts.collect();
    view["session"] = json!(record.session());
    view
}

pub async fn detail(sandbox: &ManagedSandbox, origin: &PublicOrigin) -> Value {
    let mut view = summary(sandbox).await;
    let record = sandbox.record();
    let on_timeout = if sandbox.pauses_on_expiry { "pause" } else { "kill" };
    view["envdAccessToken"] = json!(record.access_token);
    view["domain"] = json!(*origin.domain);
    view["allowInternetAccess"] = json!(record.request.network.internet);
    view["lifecycle"] = json!({ "autoResume": record.resumes_itself, "onTimeout": on_timeout });
    view["network"] = json!({
        "allowPublicTraffic": record.has_public_ports,
        "allowOut": record.request.network.allow,
        "denyOut": record.request.network.deny,
    });
    for (host, names) in record.credentials.iter().flat_map(|credentials| &credentials.headers) {
        let headers = Value::from_iter(names.iter().map(|name| (name, REDACTED)));
        view["network"]["rules"][host] = json!([{ "transform": { "headers": headers } }]);
    }
    if let Some(mask) = &record.host_mask {
        view["network"]["maskRequestHost"] = json!(mask);
    }
    view
}
