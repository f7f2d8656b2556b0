//! HTTP and WebSockets to the servers in a guest. Each request has a connection of its own.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use thawbox_sandbox::Error;

use super::{ACCESS_TOKEN, gone, has_token, running};
use crate::error::Refusal;
use crate::fleet::{Fleet, Member};
use crate::http::{Caller, Site};
use crate::settings::PublicPorts;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// They are about one connection, and so is whatever the first of them names.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"];

pub async fn forward(
    fleet: &Arc<Fleet>,
    id: &str,
    port: u16,
    mut request: Request,
) -> Result<Response, Refusal> {
    let member = fleet.get(id).ok_or_else(gone)?;
    let caller = admit(fleet, &member, port, &mut request)?;
    let mut response = relay(fleet, &member, port, request).await.into_response();
    response.extensions_mut().insert(caller);
    Ok(response)
}

/// Checks the token if one is needed, and takes out of the request what is not the guest's to see.
fn admit(fleet: &Fleet, member: &Member, port: u16, request: &mut Request) -> Result<Caller, Refusal> {
    let scheme = request.extensions().get::<Site>().map_or("http", |site| site.scheme);
    let (record, headers) = (member.record(), request.headers_mut());
    let has_access = has_token(headers, ACCESS_TOKEN, &record.access_token);
    let is_public = record.has_public_ports && fleet.public_ports != PublicPorts::Never;
    if !is_public && !has_access && !has_token(headers, TRAFFIC_TOKEN, &record.traffic_token) {
        return Err(Refusal::forbidden(
            "the sandbox's ports are not public: send its token in E2B-Traffic-Access-Token, or create it with allowPublicTraffic",
        ));
    }
    headers.remove(TRAFFIC_TOKEN);
    if has_access {
        headers.remove(ACCESS_TOKEN);
    }
    for name in ["x-api-key", "authorization"] {
        let is_key = |value: &HeaderValue| {
            fleet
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
    Ok(Caller(record.tenant.clone()))
}

async fn relay(
    fleet: &Arc<Fleet>,
    member: &Arc<Member>,
    port: u16,
    mut request: Request,
) -> Result<Response, Refusal> {
    let live = running(fleet, member).await?;
    let seat = live
        .visitors
        .clone()
        .try_acquire_owned()
        .map_err(|_| Refusal::full("the sandbox has too many visitors"))?;
    let bad_gateway = |message| {
        if live.sandbox.has_ended() { gone() } else { Refusal::new(StatusCode::BAD_GATEWAY, message) }
    };
    let stream = live.sandbox.visit(port).await.map_err(|error| match error {
        // Clients look for these words.
        Error::Guest(_) | Error::Stopped(..) => bad_gateway("The sandbox is running but port is not open"),
        error => error.into(),
    })?;
    let unanswered = |_| bad_gateway("the server in the sandbox gave no valid answer");
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(unanswered)?;
    let seat = Arc::new(seat);
    let held = seat.clone();
    tokio::spawn(async move { drop((connection.with_upgrades().await, held)) });

    let visitor = upgrade::on(&mut request);
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.version_mut() = Version::HTTP_11;
    let is_upgrade = pass_hop(request.headers_mut(), true);
    let mut response = sender.send_request(request).await.map_err(unanswered)?;
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches && !is_upgrade {
        return Err(bad_gateway("the server in the sandbox switched protocols unasked"));
    }
    if switches {
        let server = upgrade::on(&mut response);
        tokio::spawn(async move { drop((join(visitor, server).await, seat)) });
    }
    pass_hop(response.headers_mut(), switches);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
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

/// Until either side leaves.
async fn join(visitor: OnUpgrade, server: OnUpgrade) -> Result<(), hyper::Error> {
    let (visitor, server) = tokio::try_join!(visitor, server)?;
    let [(mut from_visitor, mut to_visitor), (mut from_server, mut to_server)] =
        [visitor, server].map(|end| tokio::io::split(TokioIo::new(end)));
    tokio::select! {
        _ = tokio::io::copy(&mut from_visitor, &mut to_server) => {}
        _ = tokio::io::copy(&mut from_server, &mut to_visitor) => {}
    }
    Ok(())
}
