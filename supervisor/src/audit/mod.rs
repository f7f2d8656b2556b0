//! Records what a sandbox does in its audit log. Alerts also go to its clients and to a webhook.

mod blocked;
mod commands;
mod notices;
mod transfers;
mod volumes;
mod webhook;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

pub use commands::CommandAudit;
pub use notices::{ALERT, Notices};
use notices::{Deduplicator, MAX_NOTICES};
use serde_json::{Value, json};
use thawbox_api::{Config, Error, SandboxSpec, Secrets, Totals};
use thawbox_audit::{Log, Logs, Redactor, Source};
use thawbox_egress::{Event, Kind};
use thawbox_protocol::lock;
use thawbox_protocol::text::printable;
use thawbox_s3::{Access, AuditHook};
use thawbox_vmm_client::Reporter;
use tokio::sync::{broadcast, watch};
pub use transfers::{Transfer, TransferCounter};
pub use volumes::VolumeAudit;
use webhook::Webhook;

pub struct AuditSink {
    pub id: String,
    name: Option<String>,
    log: Mutex<Log>,
    /// Whether the log took its last record.
    is_writable: watch::Sender<bool>,
    /// For the clients in other processes.
    pub notices: broadcast::Sender<String>,
    pub blocked: blocked::BlockedDestinations,
    /// Only the counts of what is recorded here.
    totals: Mutex<Totals>,
    own: Notices,
    /// `None` if denials are no alerts.
    denials: Option<Deduplicator>,
    webhook: Option<Webhook>,
    /// The S3 requests that are under way.
    requests: Mutex<BTreeMap<u64, Access>>,
    /// While a receiver is held, a failing log does not keep open files from being uploaded.
    pub flushes: watch::Sender<()>,
}

impl AuditSink {
    pub fn open(
        logs: &Logs,
        id: &str,
        spec: &SandboxSpec,
        secrets: &Secrets,
        report: Reporter,
    ) -> Result<Arc<Self>, Error> {
        let config = spec.config();
        let mut log = logs.append(id, spec.audit.max_size).map_err(unaudited)?;
        log.redactor = Redactor::new(secrets_of(config, secrets));
        Ok(Arc::new(Self {
            id: id.into(),
            name: config.name.clone(),
            log: Mutex::new(log),
            is_writable: watch::Sender::new(true),
            notices: broadcast::Sender::new(2 * MAX_NOTICES),
            blocked: Default::default(),
            totals: Mutex::default(),
            own: Notices::new(report),
            denials: spec.alerts.denied.then(Deduplicator::default),
            webhook: spec.webhook.clone().map(Webhook::new),
            requests: Mutex::default(),
            flushes: watch::Sender::default(),
        }))
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        lock(&self.log)
    }

    pub fn totals(&self) -> Totals {
        lock(&self.totals).clone()
    }

    /// Returns the record's number. If it cannot be written, [`Self::ensure_writable`] fails from then on.
    pub fn record(&self, source: Source, event: &str, details: Value) -> u64 {
        let number = self.log().write(source, event, details);
        // The next piece of work is refused with the error.
        let _ = self.ensure_writable();
        number
    }

    /// Records something that is about to be done, and fails if it must not be.
    pub fn record_before(&self, event: &str, details: Value) -> Result<u64, Error> {
        self.ensure_writable()?;
        Ok(self.record(Source::Supervisor, event, details))
    }

    /// As [`Self::record_before`], for a connection to a port of the guest. Strangers can make any number of those.
    pub fn record_inbound(&self, details: Value) -> Result<(), Error> {
        self.ensure_writable()?;
        self.log().write_or_count(Source::Supervisor, "visitor", details);
        self.ensure_writable()
    }

    /// Fails while new work has to be refused.
    pub fn ensure_writable(&self) -> Result<(), Error> {
        let mut log = self.log();
        let state = log.check();
        self.is_writable.send_if_modified(|was| std::mem::replace(was, state.is_ok()) != state.is_ok());
        state.map_err(unaudited)
    }

    /// Waits until the log has refused a record.
    pub async fn failed(&self) {
        // The sender is this value's own.
        let _ = self.is_writable.subscribe().wait_for(|is_writable| !is_writable).await;
    }

    /// `source` is whoever took the measure. `message` is for a person.
    pub fn alert(self: &Arc<Self>, source: Source, kind: &str, message: &str) {
        self.show(format!("{ALERT}{message}"));
        self.raise(source, kind, message);
    }

    pub fn note_traffic(self: &Arc<Self>, event: &Event) {
        let name = match event.kind {
            Kind::Lookup => "lookup",
            Kind::Connection => "connection",
            Kind::Request => "request",
        };
        self.record(Source::Supervisor, name, json!(event));
        if let Event { allowed: false, reason: Some(reason), host, port, .. } = event {
            self.blocked.add(host, *port);
            lock(&self.totals).denials += 1;
            let port = port.map(|port| format!(" on port {port}")).unwrap_or_default();
            let message = format!("blocked {host}{port}: {reason}").replace('\n', " ");
            if self.denials.as_ref().is_some_and(|denials| denials.is_new(&message)) {
                self.raise(Source::Supervisor, "denied", &message);
            }
            self.show(message);
        }
    }

    fn show(&self, notice: String) {
        let notice = printable(&notice);
        self.own.show(&notice);
        // It fails only if no client is watching.
        let _ = self.notices.send(notice);
    }

    fn raise(self: &Arc<Self>, source: Source, kind: &str, message: &str) {
        let message = self.log().redactor.scrub(message.as_bytes(), false);
        *lock(&self.totals).alerts.entry(kind.into()).or_default() += 1;
        let alert = self.record(source, "alert", json!({ "alert": kind, "message": message }));
        let Some(webhook) = &self.webhook else { return };
        let body = json!({ "sandbox": self.id, "name": self.name, "time": thawbox_state::now(), "alert": kind, "message": message });
        let sink = Arc::downgrade(self);
        webhook.post(thawbox_audit::json::to_line(&body), move |error| {
            if let Some(sink) = sink.upgrade() {
                let error = sink.log().redactor.scrub(error.as_bytes(), false);
                sink.show(format!("an alert did not reach the webhook: {error}"));
                sink.record(Source::Supervisor, "undelivered", json!({ "alert": alert, "error": error }));
            }
        });
    }

    /// Writes the last record, after the S3 requests that are still under way.
    pub fn close(&self, event: &str, details: Value) {
        let mut requests = lock(&self.requests);
        for access in std::mem::take(&mut *requests).into_values() {
            let error = Some("the sandbox stopped before the outcome was known".into());
            self.record(Source::Supervisor, "s3", json!(Access { error, ..access }));
        }
        self.record(Source::Supervisor, event, details);
        let mut log = self.log();
        if let (Err(cause), None) = (log.check(), log.head()) {
            drop(log);
            self.show(format!("{ALERT}the last records of the audit log are lost: {cause}"));
        }
    }

    /// Waits a moment for the alerts that are on their way.
    pub async fn settle(&self) {
        if let Some(webhook) = &self.webhook {
            webhook.settle().await;
        }
    }
}

impl AuditHook for AuditSink {
    fn begin(&self, access: Access) -> Option<u64> {
        let is_excused = || self.flushes.receiver_count() > 0 && self.log().accepts_records();
        (self.ensure_writable().is_ok() || is_excused()).then(|| {
            let mut requests = lock(&self.requests);
            let ticket = requests.last_key_value().map_or(0, |(last, _)| last + 1);
            requests.insert(ticket, access);
            ticket
        })
    }

    fn finish(&self, ticket: u64, error: Option<String>) {
        lock(&self.totals).s3_operations[usize::from(error.is_some())] += 1;
        // The lock keeps the log from ending between the two.
        let mut requests = lock(&self.requests);
        if let Some(access) = requests.remove(&ticket) {
            self.record(Source::Supervisor, "s3", json!(Access { error, ..access }));
        }
    }
}

fn unaudited(cause: thawbox_audit::Error) -> Error {
    Error::Unaudited(cause.to_string())
}

fn secrets_of(config: &Config, secrets: &Secrets) -> Vec<String> {
    let proxy_account =
        config.network.proxy.as_ref().and_then(|url| Some(url.split_once("://")?.1.rsplit_once('@')?.0));
    secrets
        .values()
        .into_iter()
        .chain(proxy_account.map(str::to_owned))
        .chain(config.alerts.webhook.clone())
        .collect()
}
