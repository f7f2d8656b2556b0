//! Where a sandbox's network events go: to its log, and if something was blocked, to a person.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use serde::Serialize;
use thawbox_egress::{Event, Sink};
use thawbox_machine::{Reporter, printable};
use thawbox_store::IoContext;
use tokio::sync::broadcast;

use crate::Error;

/// What one sandbox may add to its log in one run.
const MAX_LOG_BYTES: usize = 1 << 30;
/// How many different notices one listener is shown.
const MAX_NOTICES: usize = 32;

#[derive(Serialize)]
struct Line<'a> {
    sandbox: &'a str,
    #[serde(flatten)]
    event: &'a Event,
}

/// Shows each notice once.
pub struct Notices {
    report: Reporter,
    shown: Mutex<BTreeSet<String>>,
}

impl Notices {
    pub fn new(report: Reporter) -> Self {
        Self { report, shown: Mutex::default() }
    }

    pub fn show(&self, notice: &str) {
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        if shown.len() < MAX_NOTICES && shown.insert(notice.into()) {
            (self.report)(notice);
        }
    }
}

/// Notices go to `report`, and to whoever subscribes.
pub fn open(
    log: Option<&Path>,
    id: &str,
    report: Reporter,
) -> Result<(Sink, broadcast::Sender<String>), Error> {
    let open = |path| File::options().append(true).create(true).mode(0o600).open(path).doing("open", path);
    let (log, id, written) = (log.map(open).transpose()?, id.to_owned(), AtomicUsize::new(0));
    let (notices, own) = (broadcast::Sender::new(MAX_NOTICES), Notices::new(report));
    let subscribers = notices.clone();
    let sink = move |event: &Event| {
        let announce = |notice: String| {
            own.show(&notice);
            let _ = subscribers.send(notice);
        };
        if let Some(mut log) = log.as_ref() {
            let line = serde_json::to_string(&Line { sandbox: &id, event }).unwrap_or_default() + "\n";
            if written.fetch_add(line.len(), Ordering::Relaxed) > MAX_LOG_BYTES {
                announce("the network log has taken 1 GiB, and takes no more".into());
            } else if let Err(error) = log.write_all(line.as_bytes()) {
                announce(format!("cannot write the network log: {error}"));
            }
        }
        if let Event { allowed: false, reason: Some(reason), host, port, .. } = event {
            let port = port.map(|port| format!(" on port {port}")).unwrap_or_default();
            announce(printable(&format!("blocked {host}{port}: {reason}").replace('\n', " ")));
        }
    };
    Ok((Arc::new(sink), notices))
}
