//! A sandbox's S3 mounts: its connections to the gateway, and the uploads that must come before its end.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use thawbox_machine::{Reporter, unblock};
use thawbox_protocol::agent::Op;
use thawbox_protocol::link::Channel;
use thawbox_s3::{Gateway, Role};

use super::Supervisor;
use crate::{Error, S3};

/// Each has a thread. A guest's file server keeps up to five.
const CONNECTIONS_PER_MOUNT: usize = 8;
/// A guest cannot put off its end for longer by being slow to upload.
const FLUSH_PATIENCE: Duration = Duration::from_secs(600);

/// None if there is nothing to mount. It makes no request.
pub(super) fn gateway(store: &S3, id: &str, report: Reporter) -> Result<Option<Arc<Gateway>>, Error> {
    if store.mounts.is_empty() {
        return Ok(None);
    }
    let role = store.role_arn.clone().map(|arn| Role { arn, session_name: format!("thawbox-{id}") });
    let grants = store.mounts.iter().map(|mount| mount.grant(store)).collect();
    Ok(Some(Arc::new(Gateway::new(&store.service()?, role.as_ref(), grants, store.refresh(), report))))
}

impl Supervisor {
    /// Each connection holds one of the `seats`.
    pub(super) fn serve_objects(&self, channel: Channel, seats: &Arc<()>) {
        let has_room = Arc::strong_count(seats) <= CONNECTIONS_PER_MOUNT * self.config.s3.mounts.len();
        if let Some((gateway, seat)) = self.gateway.clone().zip(has_room.then(|| seats.clone())) {
            let journal = Arc::clone(&self.journal);
            // Either failure closes the connection, and the guest's call then fails.
            let _ = thread::Builder::new()
                .spawn(move || drop((gateway.serve(&channel, &channel, &*journal), seat)));
        }
    }

    /// Uploads what has been written to files that are still open.
    pub async fn flush(&self) -> Result<(), Error> {
        if self.config.s3.mounts.iter().all(|mount| mount.read_only) {
            return Ok(());
        }
        let _excuse = Arc::clone(&self.journal.flushes);
        let flushed = self.machine.ask_within(Op::Flush, FLUSH_PATIENCE).await;
        if let Some(gateway) = self.gateway.clone() {
            unblock(move || gateway.tidy()).await;
        }
        flushed.map(drop).map_err(|cause| Error::NotFlushed(cause.to_string()))
    }

    /// As [`Self::end`], after a flush and a last look at the guest. The sandbox ends even if those fail.
    pub async fn close(&self, reason: &str) -> Result<(), Error> {
        let _departure = self.lease.start_departure();
        let flushed = if self.has_ended() { Ok(()) } else { self.flush().await };
        if !self.has_ended() {
            self.take_last_look().await;
        }
        self.end(reason);
        flushed
    }

    /// As [`Self::close`], and then waits until the VM is gone.
    pub async fn close_and_wait(&self, reason: &str) -> Result<(), Error> {
        let flushed = self.close(reason).await;
        self.machine.monitor.stopped().await;
        self.ended().await;
        flushed
    }
}
