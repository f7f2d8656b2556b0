//! Removes sandboxes, running or paused.

use std::time::{Duration, Instant};

use thawbox_api::{Cause, EndReason, Error};
use thawbox_supervisor::{Node, StartOptions, StartSource};

use crate::{Client, spawn};

/// How long a removal waits for the outcome of a start or a resume. The resume of a hung guest takes two minutes to fail.
const START_TIMEOUT: Duration = Duration::from_secs(180);

/// Removes a sandbox in whichever state it is, or comes to be meanwhile. If this succeeds, the sandbox is gone.
///
/// Unless `cause` is [`Cause::Discarded`], its unsent writes are uploaded first, for which a paused one is resumed.
/// If an upload fails, the sandbox is paused and kept.
pub async fn remove(node: &Node, id_or_name: &str, cause: Cause) -> Result<(), Error> {
    let id = node.sandboxes().find(id_or_name)?.0.id;
    let began = Instant::now();
    loop {
        let removed = match Client::open(node, &id).await {
            Ok(client) => match client.remove_running(cause).await {
                // A crash has lost writes or work, of which the caller must hear.
                Err(error) if cause != Cause::Discarded && client.has_crashed() => {
                    return Err(error);
                }
                removed => removed,
            },
            Err(Error::Starting(_)) if began.elapsed() < START_TIMEOUT => continue,
            Err(Error::Paused(_) | Error::RolledBack(..)) => match remove_paused(node, &id, cause) {
                Ok(Removed::Yes) => Ok(()),
                Ok(Removed::HasUnsent) => {
                    async { resume_for_removal(node, &id).await?.remove_running(cause).await }.await
                }
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        match removed {
            // Somebody has paused or resumed it just now.
            Err(Error::Paused(_) | Error::RolledBack(..) | Error::NotPaused(_)) => {}
            Err(Error::Unsent(unsent)) if cause == Cause::Discarded && unsent.pause_error.is_none() => {}
            // A supervisor of the first release reports success if a pause has come first.
            Ok(()) | Err(Error::NotFound("sandbox", _) | Error::Stopped(..)) => {
                if node.sandboxes().get(&id)?.is_none() {
                    return Ok(());
                }
                tokio::time::sleep(crate::transport::POLL).await;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Whether a paused sandbox has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removed {
    /// It is gone.
    Yes,
    /// It is kept, because it has to be resumed to upload its unsent writes.
    HasUnsent,
}

/// Removes a paused sandbox. Fails with [`Error::NotPaused`] if it has a supervisor.
pub fn remove_paused(node: &Node, id: &str, cause: Cause) -> Result<Removed, Error> {
    let locked = node.sandboxes().lock_paused(id)?;
    if cause != Cause::Discarded && locked.dir.has_unsent() {
        return Ok(Removed::HasUnsent);
    }
    locked.remove(&EndReason::Removed(cause).to_string())?;
    node.collect_garbage_soon();
    Ok(Removed::Yes)
}

async fn resume_for_removal(node: &Node, id: &str) -> Result<Client, Error> {
    let resumed = spawn::start(node, id.into(), StartSource::Resume(None), StartOptions::default()).await;
    resumed.map_err(|error| match error {
        Error::NotPaused(_) | Error::NotFound("sandbox", _) => error,
        cause => Error::Invalid(format!(
            "sandbox {id} may have files that have not reached S3, and cannot be resumed to upload them: {cause}; \
             `thawbox rm --discard {id}` gives them up"
        )),
    })
}
