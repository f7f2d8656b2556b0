//! Gets a guest's disk what it is waiting for: room on the host, or a block that has to be downloaded.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use thawbox_chain::Chain;
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::monitor::{DiskHold, DiskWait, Failure, FailureKind};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::{BLOCK_PAGES, Error};
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::page_server::RETRY;
use crate::{Hold, Holds, spawn_blocking};

/// How often a held write is tried again.
const WRITE_RETRY: Duration = Duration::from_millis(250);

/// Follows the monitor's reports on `channel` until it has gone, or the `lazy_disk` proves damaged.
pub(crate) async fn follow_disk(
    holds: Holds,
    mut channel: Channel,
    lazy_disk: Option<Chain>,
) -> Option<Failure> {
    let lazy_disk = lazy_disk.map(Arc::new);
    let mut retries = channel.clone();
    let retry = async {
        loop {
            holds.disk.begun().await;
            sleep(WRITE_RETRY).await;
            retries.write_all(&[0]).await.ok()?;
        }
    };
    let listen = async {
        loop {
            let report = receive::<DiskHold>(&mut channel).await.ok()?;
            match report {
                Some(DiskWait::Room(errno)) => holds.disk.begin(format!(
                    "the sandbox's disk is held until the host has room for it: {}; free some space on the \
                     disk with the cache folder, and the sandbox carries on with nothing lost",
                    io::Error::from_raw_os_error(errno)
                )),
                _ => holds.disk.end(),
            }
            if let (Some(DiskWait::Page(page)), Some(disk)) = (report, &lazy_disk) {
                if let Err(error) = download(disk, page / BLOCK_PAGES, &holds.memory).await {
                    return Some(Failure { kind: FailureKind::BadSnapshot, message: error.to_string() });
                }
                channel.write_all(&[0]).await.ok()?;
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        failure = retry => failure,
        failure = listen => failure,
    }
}

/// Waits for a store that is down, and for room to keep the block in.
async fn download(disk: &Arc<Chain>, block: u64, hold: &Hold) -> Result<(), Error> {
    loop {
        let disk = Arc::clone(disk);
        match spawn_blocking(move || disk.fetch_block(block)).await {
            Err(error @ (Error::Transfer { .. } | Error::Store(_))) if !error.is_bad_snapshot() => {
                hold.begin(format!("the sandbox needs more of its disk from the store: {error}"));
                sleep(RETRY).await;
            }
            outcome => {
                hold.end();
                return outcome;
            }
        }
    }
}
