//! A sandbox as the tools of an MCP client.

mod checkpoints;
mod clip;
mod error;
mod output;
mod server;
mod tools;
mod workspace;

use std::sync::Arc;

pub use error::Error;
use output::Escaping;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use server::Server;
use thawbox_builder::BROWSER;
use thawbox_sandbox::{Config, Host, OnExpiry, OrNone};
use workspace::Workspace;

/// Serves one client on stdin and stdout, until stdin ends or `stop` is ready. Then the sandbox and its
/// checkpoints are removed. `report` gets lines for a person about what fails outside any call.
pub async fn serve(host: Host, mut config: Config, stop: impl Future, report: fn(&str)) -> Result<(), Error> {
    if config.on_expiry == Some(OnExpiry::Pause) {
        return Err(Error::WouldPause);
    }
    config.lease.get_or_insert(OrNone(None));
    let has_browser = config.from.as_deref().is_some_and(|name| BROWSER.is_base_of(host.as_ref(), name));
    let workspace = Arc::new(Workspace::new(host.clone(), config));
    let early = Arc::clone(&workspace);
    tokio::spawn(async move {
        // The first call tries again, and tells the client.
        match early.sandbox().await {
            Ok(_) | Err(Error::Closing) => {}
            Err(error) => report(&error.to_string()),
        }
    });
    let clearing = tokio::spawn(async move {
        if let Err(error) = checkpoints::clear_abandoned(&host).await {
            report(&format!("cannot clear the checkpoints of an earlier `thawbox mcp`: {error}"));
        }
    });
    let served = tokio::select! {
        served = converse(Server::new(Arc::clone(&workspace), has_browser)) => served,
        _ = stop => Ok(()),
    };
    let closed = workspace.close().await;
    let _ = clearing.await;
    served.and(closed)
}

async fn converse(server: Server) -> Result<(), Error> {
    match server.serve((tokio::io::stdin(), Escaping::new(tokio::io::stdout()))).await {
        Ok(service) => service.waiting().await.map(drop).map_err(|cause| Error::Protocol(cause.into())),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(cause) => Err(Error::Protocol(cause.into())),
    }
}
