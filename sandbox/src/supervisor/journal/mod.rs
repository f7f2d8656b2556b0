//! Where all that a sandbox does is told: to its audit log, and if it is an alert, to people and a webhook too.

mod notices;
mod webhook;

use std::collections::BTreeMap;
use std::env;
use std::sync::{Arc, Mutex, MutexGuard};

pub use notices::Notices;
use notices::{MAX_NOTICES, Sieve};
use serde_json::{Value, json};
use thawbox_audit::{Log, Logs, Redactor, Source};
use thawbox_egress::{Event, Kind};
use thawbox_machine::Reporter;
use thawbox_protocol::text::printable;
use thawbox_s3::{Access, Witness};
use tokio::sync::{broadcast, watch};
use webhook::Webhook;

use super::lock;
use crate::{Config, Error, state};

/// How the notices begin that no guest can cause often.
const ALERT: &str = "alert: ";

pub struct Journal {
    id: String,
    name: Option<String>,
    log: Mutex<Log>,
    /// Whether the log took its last record.
    pub is_writable: watch::Sender<bool>,
    /// For the clients in other processes.
    pub notices: broadcast::Sender<String>,
    own: Notices,
    /// `None` if denials are no alerts.
    denials: Option<Sieve>,
    webhook: Option<Webhook>,
    /// The S3 requests that are under way.
    requests: Mutex<BTreeMap<u64, Access>>,
    /// While a copy of this is held, a failing log does not keep open files from being uploaded.
    pub flushes: Arc<()>,
}

impl Journal {
    pub fn open(logs: &Logs, id: &str, config: &Config, report: Reporter) -> Result<Arc<Self>, Error> {
        let mut log = logs.append(id, config.audit.max_size()).map_err(unaudited)?;
        log.redactor = Redactor::new(secrets_of(config));
        Ok(Arc::new(Self {
            id: id.into(),
            name: config.name.clone(),
            log: Mutex::new(log),
            is_writable: watch::Sender::new(true),
            notices: broadcast::Sender::new(2 * MAX_NOTICES),
            own: Notices::new(report),
            denials: config.alerts.thresholds().denied.then(Sieve::default),
            webhook: config.alerts.webhook()?.map(Webhook::new),
            requests: Mutex::default(),
            flushes: Arc::default(),
        }))
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        lock(&self.log)
    }

    /// Returns the record's number. If it cannot be written, [`Self::admit`] fails from then on.
    pub fn record(&self, source: Source, event: &str, details: Value) -> u64 {
        let number = self.log().write(source, event, details);
        let _ = self.admit();
        number
    }

    /// Records something that is about to be done, and fails if it must not be.
    pub fn announce(&self, event: &str, details: Value) -> Result<u64, Error> {
        self.admit()?;
        Ok(self.record(Source::Supervisor, event, details))
    }

    /// Fails while new work has to be refused.
    pub fn admit(&self) -> Result<(), Error> {
        let mut log = self.log();
        let state = log.check();
        self.is_writable.send_if_modified(|was| std::mem::replace(was, state.is_ok()) != state.is_ok());
        state.map_err(unaudited)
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
            let port = port.map(|port| format!(" on port {port}")).unwrap_or_default();
            let message = format!("blocked {host}{port}: {reason}").replace('\n', " ");
            if self.denials.as_ref().is_some_and(|denials| denials.admits(&message)) {
                self.raise(Source::Supervisor, "denied", &message);
            }
            self.show(message);
        }
    }

    fn show(&self, notice: String) {
        let notice = printable(&notice);
        self.own.show(&notice);
        let _ = self.notices.send(notice);
    }

    fn raise(self: &Arc<Self>, source: Source, kind: &str, message: &str) {
        let message = self.log().redactor.scrub(message.as_bytes(), false);
        let alert = self.record(source, "alert", json!({ "alert": kind, "message": message }));
        let Some(webhook) = &self.webhook else { return };
        let body = json!({ "sandbox": self.id, "name": self.name, "time": state::now(), "alert": kind, "message": message });
        let journal = Arc::downgrade(self);
        webhook.post(body.to_string(), move |error| {
            if let Some(journal) = journal.upgrade() {
                let error = journal.log().redactor.scrub(error.as_bytes(), false);
                journal.show(format!("an alert did not reach the webhook: {error}"));
                journal.record(Source::Supervisor, "undelivered", json!({ "alert": alert, "error": error }));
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
    }

    /// Waits a moment for the alerts that are on their way.
    pub async fn settle(&self) {
        if let Some(webhook) = &self.webhook {
            webhook.settle().await;
        }
    }
}

impl Witness for Journal {
    fn begin(&self, access: Access) -> Option<u64> {
        let is_excused = || Arc::strong_count(&self.flushes) > 1 && self.log().has_grace();
        (self.admit().is_ok() || is_excused()).then(|| {
            let mut requests = lock(&self.requests);
            let ticket = requests.last_key_value().map_or(0, |(last, _)| last + 1);
            requests.insert(ticket, access);
            ticket
        })
    }

    fn finish(&self, ticket: u64, error: Option<String>) {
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

fn secrets_of(config: &Config) -> Vec<String> {
    let mut secrets: Vec<_> = config.secrets.iter().filter_map(|secret| env::var(&secret.env).ok()).collect();
    let proxy_account =
        config.network.proxy.as_ref().and_then(|url| Some(url.split_once("://")?.1.rsplit_once('@')?.0));
    secrets.extend(proxy_account.map(str::to_owned).into_iter().chain(config.alerts.webhook.clone()));
    if !config.s3.mounts.is_empty() {
        secrets.extend(thawbox_s3::secret_values());
    }
    secrets
}
