//! One sandbox for each conversation, by a key that the application chooses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::VariableSecret;
use thawbox_api::config::Size;
use thawbox_egress::placeholder;
use tokio::sync::watch;

use super::listings::{Page, read_listing, summaries};
use super::requests::{
    HeaderRules, MOUNTS, WantedVolume, check_credentials, check_labels, find_volumes, fingerprint,
    has_public_ports, seal_credentials,
};
use super::{Answer, Name, Tenant, views};
use crate::error::ApiError;
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::limits::Reservation;
use crate::sandboxes::record::{Key, KeyBinding};
use crate::sandboxes::{Listing, ManagedSandbox, Progress, ServerRecord};
use crate::secrets::Credentials;
use crate::state::{Server, Shared};
use crate::tenants::{SandboxRequest, untagged};
use crate::time::{UnixMillis, rfc3339};

const MAX_KEY: usize = 256;

/// Numbers the calls, so that one which waits for a start cannot undo a later one.
static TURNS: AtomicU64 = AtomicU64::new(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Session {
    user: Option<String>,
    org: Option<String>,
    template: Option<String>,
    mounts: Option<Vec<String>>,
    env: Option<BTreeMap<String, String>>,
    metadata: Option<BTreeMap<String, String>>,
    cpus: Option<u32>,
    memory: Option<Size>,
    volumes: Option<Vec<WantedVolume>>,
    secrets: Option<Vec<VariableSecret>>,
    #[serde(default)]
    rules: HeaderRules,
    wait: Option<bool>,
}

impl Session {
    fn template(&self) -> &str {
        self.template.as_deref().map(untagged).filter(|name| *name != "base").unwrap_or("default")
    }

    /// With the placeholders of its secrets.
    fn variables(&self) -> BTreeMap<String, String> {
        let placeholders =
            self.secrets.iter().flatten().map(|secret| (secret.env.clone(), placeholder(&secret.env)));
        self.env.clone().into_iter().flatten().chain(placeholders).collect()
    }

    fn credentials(&self) -> Credentials {
        Credentials { variables: self.secrets.clone().unwrap_or_default(), ..self.rules.credentials() }
    }

    /// Of all that cannot change while it has its sandbox. The sessions of the first release stored only the first part.
    fn fingerprint(&self) -> String {
        let first = (&self.user, &self.org, self.template(), &self.mounts);
        let rest = json!([
            self.variables(),
            self.metadata.clone().unwrap_or_default(),
            self.cpus,
            self.memory,
            self.volumes.clone().unwrap_or_default()
        ]);
        if rest == json!([{}, {}, null, null, []]) {
            fingerprint(&first)
        } else {
            fingerprint(&(first, rest))
        }
    }

    fn record(&self, server: &Server, tenant: &str, key: &str) -> Result<ServerRecord, ApiError> {
        let mut metadata = self.metadata.clone().unwrap_or_default();
        let env = self.variables();
        check_labels(&metadata, &env)?;
        if let Some(label) =
            ["user", "org", "session", MOUNTS].into_iter().find(|label| metadata.contains_key(*label))
        {
            return Err(ApiError::invalid(format!(
                "a session's metadata cannot have {label:?}, which has a field of its own"
            )));
        }
        let labels = [("user", self.user.clone()), ("org", self.org.clone()), ("session", Some(key.into()))];
        metadata.extend(labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        let request = SandboxRequest {
            source: server.tenants.templates(tenant).find(self.template())?,
            user: self.user.clone(),
            org: self.org.clone(),
            mounts: self.mounts.clone(),
            cpus: self.cpus,
            memory: self.memory.map(|size| size.0),
            env,
            volumes: find_volumes(server, tenant, self.volumes.clone())?,
            ..SandboxRequest::default()
        };
        Ok(ServerRecord {
            tenant: tenant.into(),
            template: self.template().into(),
            request,
            metadata,
            has_public_ports: has_public_ports(server, None)?,
            resumes_itself: true,
            credentials: seal_credentials(server, tenant, &self.credentials())?,
            ..ServerRecord::default()
        })
    }

    /// Waits for its sandbox, and gives that the secrets and the rules that this request has.
    async fn settle(
        self,
        server: Arc<Server>,
        progress: watch::Receiver<Progress>,
        turn: u64,
    ) -> Result<Arc<ManagedSandbox>, ApiError> {
        let sandbox = Progress::outcome(progress).await?;
        let Credentials { variables, headers } = self.credentials();
        let [of_secrets, of_rules] = &sandbox.latest_turns;
        let is_latest = |latest: &AtomicU64| latest.fetch_max(turn, Ordering::Relaxed) < turn;
        let change = |credentials: &mut Credentials| {
            if self.secrets.is_some() && is_latest(of_secrets) {
                credentials.variables = variables;
            }
            if self.rules.0.is_some() && is_latest(of_rules) {
                credentials.headers = headers;
            }
        };
        server.sandboxes.change_credentials(&sandbox, change).await?;
        Ok(sandbox)
    }
}

pub async fn put(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
    Fields(session): Fields<Session>,
) -> Answer {
    if key.len() > MAX_KEY || key.contains(char::is_control) {
        return Err(ApiError::invalid(format!(
            "a session's key is up to {MAX_KEY} bytes, with no control character"
        )));
    }
    let turn = TURNS.fetch_add(1, Ordering::Relaxed);
    check_credentials(&server, &tenant, &session.credentials())?;
    server.builds.provide_built_in(&tenant, session.template()).await?;
    let binding = KeyBinding { key: Key::Session(key.clone()), request: session.fingerprint() };
    let progress = server.bindings.acquire(&tenant, binding, || session.record(&server, &tenant, &key))?;
    if session.wait == Some(false) {
        let known = progress.borrow().clone();
        // The client's next call finds any failure.
        tokio::spawn(session.settle(server, progress, turn));
        return Ok((StatusCode::ACCEPTED, Json(quick_view(&key, known))).into_response());
    }
    let sandbox = session.settle(server, progress, turn).await?;
    Ok(Json(view(&key, Progress::Done(sandbox)).await).into_response())
}

/// The sessions that have a sandbox. It takes the filters of a listing of sandboxes.
pub async fn list(
    State(server): Shared,
    Tenant(tenant): Tenant,
    memory: Reservation,
    mut query: Query,
) -> Answer {
    let page = Page::of(&mut query)?;
    let states = query.take("state");
    let listing = Listing { only_sessions: true, ..read_listing(query, &page, states.as_deref())? };
    let item = |(place, mut summary): (String, Value)| {
        let is_running = summary["state"] == "running";
        let end = summary[if is_running { "endAt" } else { "expiresAt" }].take();
        let item = json!({
            "key": summary["session"],
            "state": summary["state"],
            "sandbox_id": summary["sandboxID"],
            "template": summary["templateID"],
            "metadata": summary["metadata"],
            "started_at": summary["startedAt"],
            "expires_at": (end != rfc3339(UnixMillis::MAX)).then_some(end),
        });
        (place, item)
    };
    Ok(page.respond(summaries(&server, &tenant, &memory, &listing).await?.into_iter().map(item).collect()))
}

pub async fn get(State(server): Shared, Tenant(tenant): Tenant, Name(key): Name) -> Answer {
    if let Some(progress) = server.bindings.progress_of(&tenant, &Key::Session(key.clone())) {
        return Ok(Json(view(&key, progress).await).into_response());
    }
    let lost = server.bindings.loss_of(&tenant, &key)?.ok_or_else(|| ApiError::missing("session", &key))?;
    let message =
        format!("session {key:?} has lost its sandbox {} at {}: {}", lost.sandbox_id, lost.time, lost.reason);
    Ok((StatusCode::NOT_FOUND, Json(json!({ "code": 404, "message": message, "lost": lost })))
        .into_response())
}

pub async fn delete(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
) -> Result<StatusCode, ApiError> {
    let was_known = server.bindings.release(&tenant, &key).await?;
    was_known.then_some(StatusCode::NO_CONTENT).ok_or_else(|| ApiError::missing("session", &key))
}

/// What can be said without asking the sandbox.
fn quick_view(key: &str, progress: Progress) -> Value {
    let (state, sandbox, error) = match progress {
        Progress::Starting(Some(sandbox)) if sandbox.running().is_some() => ("running", Some(sandbox), None),
        Progress::Starting(sandbox) => ("starting", sandbox, None),
        Progress::Done(sandbox) if sandbox.pause().is_some() => ("paused", Some(sandbox), None),
        Progress::Done(sandbox) => ("running", Some(sandbox), None),
        Progress::Failed(error) => ("failed", None, Some(error.message)),
    };
    let sandbox = sandbox.as_deref();
    json!({
        "key": key,
        "state": state,
        "sandbox_id": sandbox.map(|sandbox| &sandbox.id),
        "expires_at": null,
        "error": error,
        "rollback": sandbox.map(views::rollback),
        "replaced": sandbox.and_then(|sandbox| sandbox.record().replaced.clone()),
    })
}

async fn view(key: &str, progress: Progress) -> Value {
    let Progress::Done(sandbox) = &progress else { return quick_view(key, progress) };
    let end = views::end(sandbox).await.or_else(|| sandbox.expiry());
    let mut view = quick_view(key, progress);
    view["expires_at"] = json!(end.map(rfc3339));
    view
}
