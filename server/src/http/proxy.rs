//! Passes a request on over HTTP/1.1, and its response back, upgrades included.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use thawbox_egress::transport::{self, RESET_TIMEOUT, Socket, Tunnel};
use tokio::net::UnixStream;

use crate::error::ApiError;

/// They are about one connection, and so is whatever the first of them names.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"];

/// A request that has been passed on.
pub struct Exchange {
    visitor: OnUpgrade,
    version: Version,
    is_upgrade: bool,
    /// The visitor's.
    socket: Socket,
}

impl Exchange {
    /// Readies `request`, which has come over `socket`, for the next hop.
    pub fn begin(request: &mut Request, socket: Socket) -> Self {
        let visitor = upgrade::on(&mut *request);
        let version = request.version();
        if version == Version::HTTP_2 {
            join_cookies(request.headers_mut());
        }
        *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        *request.version_mut() = Version::HTTP_11;
        Self { visitor, version, is_upgrade: pass_hop(request.headers_mut(), true), socket }
    }

    /// The response for the visitor. After an upgrade, `guard` is kept for as long as that lasts.
    pub fn finish(
        self,
        mut response: Response<Incoming>,
        guard: impl Send + 'static,
    ) -> Result<Response, ApiError> {
        let Self { visitor, version, is_upgrade, socket } = self;
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches && !is_upgrade {
            return Err(ApiError::new(
                StatusCode::BAD_GATEWAY,
                "the server in the sandbox switched protocols unasked",
            ));
        }
        if switches || version < Version::HTTP_11 {
            // Nothing but the end of the connection tells the visitor whether it has had everything.
            socket.reset_on_close();
        }
        if switches {
            let server = upgrade::on(&mut response);
            let socket = socket.clone();
            tokio::spawn(async move { drop((join(visitor, server, socket).await, guard)) });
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
