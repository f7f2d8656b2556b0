//! HTTP and WebSockets to the servers in a guest. Each request has a connection of its own.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use thawbox_api::Error;
use thawbox_api::control::LeaseChange;
use thawbox_egress::transport::Socket;

use super::{ACCESS_TOKEN, for_envd, gone, has_token, wake};
use crate::error::ApiError;
use crate::http::PublicOrigin;
use crate::http::proxy::Exchange;
use crate::limits::{Access, Reservation};
use crate::sandboxes::ManagedSandbox;
use crate::settings::PublicPorts;
use crate::state::Server;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// For each direction, and so for the head of a guest's answer.
const MAX_BUFFER: usize = 128 << 10;

pub async fn forward(
    server: &Arc<Server>,
    id: &str,
    port: u16,
    mut request: Request,
    socket: Socket,
) -> Result<Response, ApiError> {
    let sandbox = server.sandboxes.tracker.get(id).ok_or_else(gone)?;
    let access = admit(server, &sandbox, port, &mut request)?;
    let handle =
        async |request| for_envd(relay(server, &sandbox, port, request, socket).await.into_response());
    Ok(server.within_limits(&sandbox.tenant, access, request, handle).await)
}

/// Checks the token if one is needed, and takes out of the request what is not the guest's to see.
fn admit<'a>(
    server: &Server,
    sandbox: &'a ManagedSandbox,
    port: u16,
    request: &mut Request,
) -> Result<Access<'a>, ApiError> {
    let scheme = request.extensions().get::<PublicOrigin>().map_or("http", |origin| origin.scheme);
    let record = sandbox.record();
    let headers = request.headers_mut();
    let has_access = has_token(headers, ACCESS_TOKEN, &record.access_token);
    let is_public = record.has_public_ports && server.public_ports != PublicPorts::Never;
    let has_any_token = has_access || has_token(headers, TRAFFIC_TOKEN, &record.traffic_token);
    if !is_public && !has_any_token {
        return Err(ApiError::forbidden(
            "the sandbox's ports are not public: send its token in E2B-Traffic-Access-Token, or create it with allowPublicTraffic",
        ));
    }
    headers.remove(TRAFFIC_TOKEN);
    if has_access {
        headers.remove(ACCESS_TOKEN);
    }
    for name in ["x-api-key", "authorization"] {
        let is_key = |value: &HeaderValue| {
            server
                .tenants
                .of_key(value.as_bytes().strip_prefix(b"Bearer ").unwrap_or(value.as_bytes()))
                .is_some()
        };
        if headers.get_all(name).iter().any(is_key) {
            headers.remove(name);
        }
    }
    let mask =
        record.host_mask.as_ref().and_then(|mask| mask.replace("${PORT}", &port.to_string()).parse().ok());
    if let Some(original) = mask.and_then(|mask| headers.insert(header::HOST, mask)) {
        headers.insert("x-forwarded-host", original);
    }
    headers.entry("x-forwarded-proto").or_insert(HeaderValue::from_static(scheme));
    Ok(if has_any_token { Access::Sandbox(&sandbox.request_memory) } else { Access::Public })
}

async fn relay(
    server: &Arc<Server>,
    sandbox: &Arc<ManagedSandbox>,
    port: u16,
    mut request: Request,
    socket: Socket,
) -> Result<Response, ApiError> {
    let memory = Reservation::of(request.extensions())?;
    let running = wake(server, sandbox, &memory).await?;
    let permit = running
        .port_requests
        .clone()
        .try_acquire_owned()
        .map_err(|_| ApiError::full("the sandbox has too many requests to its ports"))?;
    let bad_gateway = |message| ApiError::new(StatusCode::BAD_GATEWAY, message);
    let stream = running.client.connect_port(port).await.map_err(|error| match error {
        // Clients look for these words.
        Error::Guest(_) => bad_gateway("The sandbox is running but port is not open"),
        error => error.into(),
    })?;
    let unanswered = |_: hyper::Error| bad_gateway("the server in the sandbox gave no valid answer");
    let handshake = http1::Builder::new()
        .max_buf_size(MAX_BUFFER)
        .title_case_headers(true)
        .handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(unanswered)?;
    let permit = Arc::new((permit, memory));
    let held = permit.clone();
    tokio::spawn(async move { drop((connection.with_upgrades().await, held)) });

    let exchange = Exchange::begin(&mut request, socket);
    let response = match sender.send_request(request).await {
        Ok(response) => response,
        Err(error) => {
            // A pause or a removal resets the connections before it is over. This waits for it, and reports it.
            running.change_lease(LeaseChange::Use).await?;
            return Err(unanswered(error));
        }
    };
    exchange.finish(response, permit)
}
