//! HTTP and WebSockets to the servers in a guest. Each request has a connection of its own.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use thawbox_api::Error;
use thawbox_api::control::LeaseChange;
use thawbox_egress::transport::{self, RESET_TIMEOUT, Socket, Tunnel};
use tokio::net::UnixStream;

use super::{ACCESS_TOKEN, for_envd, gone, has_token, wake};
use crate::error::ApiError;
use crate::http::PublicOrigin;
use crate::limits::{Access, Reservation};
use crate::sandboxes::ManagedSandbox;
use crate::settings::PublicPorts;
use crate::state::Server;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// For each direction, and so for the head of a guest's answer.
const MAX_BUFFER: usize = 128 << 10;
/// They are about one connection, and so is whatever the first of them names.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"];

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

    let visitor = upgrade::on(&mut request);
    let version = request.version();
    let has_chunks = version >= Version::HTTP_11;
    if version == Version::HTTP_2 {
        join_cookies(request.headers_mut());
    }
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.version_mut() = Version::HTTP_11;
    let is_upgrade = pass_hop(request.headers_mut(), true);
    let mut response = match sender.send_request(request).await {
        Ok(response) => response,
        Err(error) => {
            // A pause or a removal resets the connections before it is over. This waits for it, and reports it.
            running.change_lease(LeaseChange::Use).await?;
            return Err(unanswered(error));
        }
    };
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches && !is_upgrade {
        return Err(bad_gateway("the server in the sandbox switched protocols unasked"));
    }
    if switches || !has_chunks {
        // Nothing but the end of the connection tells the visitor whether it has had everything.
        socket.reset_on_close();
    }
    if switches {
        let guest = upgrade::on(&mut response);
        let socket = socket.clone();
        tokio::spawn(async move { drop((join(visitor, guest, socket).await, permit)) });
    }
    pass_hop(response.headers_mut(), switches);
    *response.version_mut() = Version::HTTP_11;
    let cut = move |error| {
        // HTTP/2 resets the one stream.
        if version != Version::HTTP_2 {
            socket.reset_on_close();
        }
        error
    };
    Ok(response.map(|body| Body::new(body.map_err(cut))))
}

/// HTTP/2 may send each cookie by itself, which HTTP/1.1 does not allow.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies =
        Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes)).join(&b"; "[..]);
    if let Some(joined) = HeaderValue::from_bytes(&cookies).ok().filter(|joined| !joined.is_empty()) {
        headers.insert(header::COOKIE, joined);
    }
}

/// Removes what was for the last hop, but for an upgrade if that may stay. Says whether one has.
fn pass_hop(headers: &mut HeaderMap, may_upgrade: bool) -> bool {
    let protocol = headers.get(header::UPGRADE).cloned().filter(|_| may_upgrade);
    let named = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|names| names.to_str().unwrap_or_default().split(','));
    for name in Vec::from_iter(named.map(str::trim).chain(HOP_BY_HOP).map(str::to_owned)) {
        headers.remove(name);
    }
    let Some(protocol) = protocol else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}

/// Until both sides have finished. If either is reset, so is the other.
async fn join(visitor: OnUpgrade, server: OnUpgrade, socket: Socket) -> Result<(), hyper::Error> {
    let (visitor, server) = tokio::try_join!(visitor, server)?;
    let mut server = TokioIo::new(server);
    // After its FIN, no read would show that the visitor has gone.
    let visitor_gone = async move {
        socket.failed().await;
        tokio::time::sleep(RESET_TIMEOUT).await;
    };
    let is_whole = tokio::select! {
        relayed = transport::relay(TokioIo::new(visitor), &mut server) => relayed.is_ok(),
        () = visitor_gone => false,
    };
    if is_whole && let Ok(parts) = server.into_inner().downcast::<TokioIo<Tunnel<UnixStream>>>() {
        parts.io.into_inner().closed().await;
    }
    Ok(())
}
