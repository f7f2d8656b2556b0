//! A client of the server in the code interpreter's template.

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use thawbox_api::error::host_error;
use thawbox_api::{Cause, Error, SandboxSpec};
use thawbox_client::{Client, FirstCommand, LocalSandbox};
use thawbox_protocol::text::printable;
use thawbox_supervisor::Node;

/// The template's name, which E2B's code interpreter SDKs ask for.
pub const NAME: &str = "code-interpreter-v1";
const PORT: u16 = 49999;
/// As many as a working set is learned from.
const REHEARSALS: usize = 3;
/// The longest event that [`execute`] takes.
const MAX_EVENT: usize = 32 << 20;

/// Runs cells in sandboxes with `spec`, so that no user's first cell has to wait for its pages.
pub(crate) async fn rehearse(node: &Node, spec: SandboxSpec) -> Result<(), Error> {
    for _ in 0..REHEARSALS {
        let (client, _owner) = LocalSandbox::start(node, spec.clone(), FirstCommand::default()).await?;
        for _ in 0..2 {
            execute(&client, &json!({ "code": "print(6); 6 * 7" }), &mut |_| {}).await?;
        }
        client.remove_running(Cause::Requested).await?;
    }
    Ok(())
}

/// Has the interpreter in a sandbox run a cell, and passes on each event. Dropping the future interrupts the cell.
pub async fn execute(
    sandbox: &Client,
    cell: &Value,
    on_event: &mut (dyn FnMut(Value) + Send),
) -> Result<(), Error> {
    let stream = sandbox.connect_port(PORT).await.map_err(|error| match error {
        Error::Guest(_) => {
            Error::Guest(format!("no code interpreter runs in the sandbox: start it with --from {NAME}"))
        }
        error => error,
    })?;
    let broken =
        |error: hyper::Error| Error::Guest(format!("the code interpreter's answer is broken: {error}"));
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let request = Request::post("/execute")
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json");
    let request = request.body(Full::new(Bytes::from(cell.to_string()))).map_err(host_error)?;
    let exchange = async move {
        let mut response = sender.send_request(request).await.map_err(broken)?;
        let mut unread = Vec::new();
        while let Some(frame) = response.frame().await {
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                unread.extend(piece);
                if piece.ends_with(b"\n") && response.status().is_success() {
                    on_event(serde_json::from_slice(&std::mem::take(&mut unread)).unwrap_or_default());
                }
            }
            if unread.len() > MAX_EVENT {
                return Err(Error::Guest(format!("a result is larger than {} MiB", MAX_EVENT >> 20)));
            }
        }
        if response.status().is_success() {
            Ok(())
        } else {
            Err(Error::Guest(printable(String::from_utf8_lossy(&unread).trim())))
        }
    };
    let drive = async {
        // The exchange sees any error.
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = exchange => outcome,
        never = drive => never,
    }
}
