//! Sandboxes, as E2B's clients expect them.

use std::sync::Arc;

use serde_json::{Value, json};
use thawbox_sandbox::OnExpiry;

use crate::fleet::record::written;
use crate::fleet::{Fleet, Member};
use crate::http::Site;

/// By it, clients decide which features of a sandbox to use.
const AGENT_VERSION: &str = "0.6.4";

/// All that it takes to use one.
pub fn access(member: &Member, site: &Site) -> Value {
    let mut view = basics(member);
    let record = member.record();
    view["envdAccessToken"] = json!(record.access_token);
    view["trafficAccessToken"] = json!(record.traffic_token);
    view["domain"] = json!(*site.domain);
    view
}

fn basics(member: &Member) -> Value {
    let record = member.record();
    json!({
        "sandboxID": member.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "thawbox",
        "envdVersion": AGENT_VERSION,
        "cpuCount": record.size.0,
        "memoryMB": record.size.1 >> 20,
        "diskSizeMB": record.size.2 >> 20,
    })
}

/// A line of a listing, unless it has ended meanwhile.
pub async fn summary(fleet: &Arc<Fleet>, member: &Arc<Member>) -> Option<Value> {
    let end = fleet.end_of(member).await;
    if end.is_none() {
        fleet.get(&member.id)?;
    }
    let mut view = basics(member);
    let record = member.record();
    view["state"] = json!(if end.is_some() { "running" } else { "paused" });
    view["startedAt"] = json!(written(record.started));
    view["endAt"] = json!(written(end.or(record.rest.map(|rest| rest.since)).unwrap_or(record.started)));
    view["expiresAt"] = json!(record.expiry().filter(|_| end.is_none()).map(written));
    view["pausedRetentionSeconds"] = json!(record.retention);
    view["metadata"] = json!(record.metadata);
    view["volumeMounts"] = json!([]);
    Some(view)
}

pub async fn detail(fleet: &Arc<Fleet>, member: &Arc<Member>, site: &Site) -> Option<Value> {
    let mut view = summary(fleet, member).await?;
    let record = member.record().clone();
    let pauses = fleet.tenants.on_expiry(&record.tenant, &record.wish) == OnExpiry::Pause;
    view["envdAccessToken"] = json!(record.access_token);
    view["domain"] = json!(*site.domain);
    view["allowInternetAccess"] = json!(record.wish.network.internet);
    view["lifecycle"] =
        json!({ "autoResume": record.resumes_itself, "onTimeout": if pauses { "pause" } else { "kill" } });
    view["network"] = json!({
        "allowPublicTraffic": record.has_public_ports,
        "allowOut": record.wish.network.allow,
        "denyOut": record.wish.network.deny,
    });
    record.host_mask.into_iter().for_each(|mask| view["network"]["maskRequestHost"] = json!(mask));
    Some(view)
}
