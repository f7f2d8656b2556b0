//! A sandbox's S3 mounts: its connections to the gateway, and the writes that have not reached the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use thawbox_api::Error;
use thawbox_api::config::S3;
use thawbox_guest_protocol::agent::{Failure, FailureKind, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::mux::Channel;
use thawbox_protocol::text::printable;
use thawbox_s3::Gateway;
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::agent::{Agent, SHORT_SILENCE};
use crate::audit::AuditSink;

/// Each has a thread. A guest's file server keeps up to five.
const CONNECTIONS_PER_MOUNT: usize = 8;
/// A guest cannot put off its end for longer by being slow to upload.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a command's end waits for the uploads of the files that it has closed.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);

pub struct S3Mounts {
    /// `None` if there are no mounts.
    pub gateway: Option<Arc<Gateway>>,
    agent: Arc<Agent>,
    audit: Arc<AuditSink>,
    permits: Arc<Semaphore>,
    is_writable: bool,
    /// Whether the guest has used its mounts, or may have before it was saved.
    is_used: AtomicBool,
}

impl S3Mounts {
    pub fn new(
        store: &S3,
        gateway: Option<Gateway>,
        agent: Arc<Agent>,
        audit: Arc<AuditSink>,
        was_saved: bool,
    ) -> Self {
        Self {
            gateway: gateway.map(Arc::new),
            agent,
            audit,
            permits: Arc::new(Semaphore::new(CONNECTIONS_PER_MOUNT * store.mounts.len())),
            is_writable: store.mounts.iter().any(|mount| !mount.read_only),
            is_used: AtomicBool::new(was_saved),
        }
    }

    /// Serves a connection of the guest's. If it cannot, the connection is closed, and the guest's call fails.
    pub fn serve(&self, channel: Channel) {
        self.is_used.store(true, Ordering::SeqCst);
        let Some((gateway, permit)) = self.gateway.clone().zip(self.permits.clone().try_acquire_owned().ok())
        else {
            return;
        };
        let audit = Arc::clone(&self.audit);
        let serve = move || {
            if let Err(error) = gateway.serve(&channel, &channel, &*audit) {
                tracing::debug!(%error, "a connection to the S3 gateway has ended");
            }
            drop(permit);
        };
        if let Err(error) = thread::Builder::new().spawn(serve) {
            tracing::warn!(%error, "cannot start a thread for the S3 gateway");
        }
    }

    pub async fn fetch_credentials(&self) -> Result<(), Error> {
        let Some(gateway) = self.gateway.clone() else { return Ok(()) };
        Ok(spawn_blocking(move || gateway.fetch_credentials()).await?)
    }

    /// A guest cannot write to a file before it has asked the gateway about it.
    pub fn may_have_unsent(&self) -> bool {
        self.is_writable && self.is_used.load(Ordering::SeqCst)
    }

    /// Uploads the writes to files that are still open, and those whose upload has failed. The error lists the
    /// files that could not be uploaded.
    pub async fn flush(&self) -> Result<(), String> {
        if !self.may_have_unsent() {
            return Ok(());
        }
        let _flushing = self.audit.flushes.subscribe();
        let flushed =
            self.agent.unless_silent(SHORT_SILENCE, self.agent.vm.ask_within(Op::Flush, FLUSH_TIMEOUT)).await;
        if let Some(gateway) = self.gateway.clone() {
            spawn_blocking(move || gateway.abort_failed_uploads()).await;
        }
        flushed.map_err(|cause| cause.to_string())?.map(drop).map_err(|cause| cause.to_string())
    }

    /// A warning for the user of a command that has ended, if what it wrote to S3 mounts is not stored.
    pub async fn check_writes(&self, pid: u32) -> Option<String> {
        if !self.may_have_unsent() {
            return None;
        }
        let exchange =
            async { receive(&mut self.agent.vm.request(Op::CheckWrites(pid)).await.ok()?).await.ok() };
        match timeout(CHECK_TIMEOUT, exchange).await {
            Ok(Some(Reply::Failed(Failure { kind: FailureKind::Other, message }))) => {
                Some(printable(&message))
            }
            // That includes the refusal of an agent from the first release, which does not know the request.
            Ok(_) => None,
            Err(_) => Some("files have not reached S3 yet, and are still being uploaded".into()),
        }
    }
}
