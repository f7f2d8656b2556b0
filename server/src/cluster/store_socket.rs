//! Serves the cluster's files to the supervisors and the command line, which get neither its key nor its credentials.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use thawbox_api::id::is_id;
use thawbox_cluster::Error;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_state::{StoreFailure, StoreRequest, StoreResponse};
use thawbox_vmm_client::spawn_blocking;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

use super::context::Context;

/// How long to wait for a descriptor to become free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub async fn serve(context: Arc<Context>, listener: UnixListener) -> Infallible {
    loop {
        match listener.accept().await {
            // An error only means that the client has gone.
            Ok((client, _)) => drop(tokio::spawn(answer(context.clone(), client))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

async fn answer(context: Arc<Context>, mut client: UnixStream) -> io::Result<()> {
    let request = receive(&mut client).await?;
    let (response, bytes): (StoreResponse, _) =
        match spawn_blocking(move || carry_out(&context, request)).await {
            Ok((number, bytes)) => (Ok(number), bytes),
            Err(error @ Error::Damaged(_)) => {
                tracing::error!(%error, "failure");
                (Err(StoreFailure::Damaged), Vec::new())
            }
            Err(error) => (Err(StoreFailure::Unavailable(error.to_string())), Vec::new()),
        };
    send(&mut client, &response).await?;
    client.write_all(&bytes).await
}

fn carry_out(context: &Context, request: StoreRequest) -> Result<(u64, Vec<u8>), Error> {
    match request {
        StoreRequest::Size(digest) => Ok((context.files.size(&digest)?, Vec::new())),
        StoreRequest::Read(digest, range) => {
            let bytes = context.files.read(&digest, range)?;
            context.metrics.cluster_events("downloaded_bytes").inc_by(bytes.len() as u64);
            Ok((bytes.len() as u64, bytes))
        }
        StoreRequest::AuditLog(id) => {
            let is_own = context.sandboxes.get(&id).is_some_and(|object| context.is_own(&object.spec.server));
            if is_id(&id) && !is_own {
                context.audit.download(&id)?;
            }
            Ok((0, Vec::new()))
        }
    }
}
