//! Relays HTTP/1 one request at a time, so that each can be checked, given its secrets and recorded.

use std::error::Error;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, HeaderMap, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::allowed::AllowedConnection;
use crate::error::Failure;
use crate::event::{Event, PendingEvent};
use crate::filter::Filtered;
use crate::target::TargetEscaper;
use crate::{lock, transport};

/// The size of hyper's buffers, which also limits a message's head.
pub const MAX_HEAD_BYTES: usize = 128 << 10;
pub const MAX_HEADERS: usize = 500;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

struct Relay<'a> {
    allowed: &'a AllowedConnection<'a>,
    is_tls: bool,
    sender: tokio::sync::Mutex<SendRequest<Body>>,
    /// Whether the latest request is an upgrade or a `CONNECT`.
    may_upgrade: AtomicBool,
    /// The guest's and the server's connection, once the server has accepted an upgrade.
    upgraded: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

pub async fn relay_requests(
    allowed: &AllowedConnection<'_>,
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    upstream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_tls: bool,
) -> Result<(), Failure> {
    let mut server_side = client::Builder::new();
    server_side.max_headers(MAX_HEADERS);
    let server_side =
        server_side.preserve_header_case(true).max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(upstream));
    let (sender, server_side) = server_side.await.map_err(io::Error::other)?;
    let relay = Relay {
        allowed,
        is_tls,
        sender: sender.into(),
        may_upgrade: AtomicBool::new(false),
        upgraded: Mutex::default(),
    };
    {
        let mut guest_side = server::Builder::new();
        guest_side.max_headers(MAX_HEADERS);
        guest_side
            .preserve_header_case(true)
            .max_buf_size(MAX_HEAD_BYTES)
            .half_close(true)
            .auto_date_header(false);
        let service = service_fn(|request| relay.handle(request));
        let guest = TokioIo::new(Filtered::new(guest, TargetEscaper::default()));
        let mut guest_side = pin!(guest_side.serve_connection(guest, service).with_upgrades());
        let served = tokio::select! {
            biased;
            served = &mut guest_side => served,
            _ = server_side.with_upgrades() => {
                // A graceful shutdown would turn the response's `Connection: upgrade` into `close`.
                if !relay.may_upgrade.load(Ordering::Relaxed) {
                    guest_side.as_mut().graceful_shutdown();
                }
                guest_side.await
            }
        };
        served.map_err(|error| match error.source().and_then(|cause| cause.downcast_ref()) {
            Some(Failure::NoResponse(_)) => Failure::NoResponse(error),
            _ if error.is_parse() => Failure::Malformed(error.to_string()),
            _ => io::Error::other(error).into(),
        })?;
    }
    let Some((guest_side, server_side)) = lock(&relay.upgraded).take() else { return Ok(()) };
    let (guest_side, server_side) = tokio::try_join!(guest_side, server_side).map_err(io::Error::other)?;
    Ok(transport::relay(TokioIo::new(guest_side), TokioIo::new(server_side)).await?)
}

impl Relay<'_> {
    /// If the server hangs up, so does this, and the client may try again as it would have.
    async fn handle(&self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let record = self.allowed.begin_request(request.method().as_str(), request.uri().path());
        let response = match self.forward(request, &record).await.inspect_err(|failure| record.fail(failure))
        {
            Err(failure) if failure.is_denial() => forbidden(&failure),
            outcome => outcome?,
        };
        record.update(|event| event.status = Some(response.status().as_u16()));
        Ok(response)
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        record: &Arc<PendingEvent>,
    ) -> Result<Response<Body>, Failure> {
        self.check(&request)?;
        // Java offers it with every request. It would hide the hosts of later ones, and a server is free to decline.
        if self.allowed.check_unparseable("HTTP/2").is_err() {
            decline_http2(request.headers_mut());
        }
        if self.is_tls {
            self.allowed.add_secrets(&request.method().clone(), request.headers_mut())?;
        }
        let may_upgrade = request.headers().contains_key(UPGRADE) || request.method() == Method::CONNECT;
        self.may_upgrade.store(may_upgrade, Ordering::Relaxed);
        let guest_side = upgrade::on(&mut request);
        let tunnels = request.method() == Method::CONNECT;

        let request = request.map(|body| counted(body, record, |event| &mut event.sent));
        let mut sender = self.sender.lock().await;
        sender.ready().await.map_err(Failure::NoResponse)?;
        let mut response = sender.send_request(request).await.map_err(Failure::NoResponse)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS || (tunnels && response.status().is_success())
        {
            *lock(&self.upgraded) = Some((guest_side, upgrade::on(&mut response)));
        } else {
            self.may_upgrade.store(false, Ordering::Relaxed);
        }
        // A body that ends with the connection has to stay one, which hyper allows only in HTTP/1.0. In chunks, it
        // would get a last chunk that vouches for it, although TLS may have ended without `close_notify`.
        let is_delimited = response.body().size_hint().exact().is_some()
            || response.headers().contains_key(TRANSFER_ENCODING);
        if self.is_tls && !is_delimited {
            *response.version_mut() = Version::HTTP_10;
        }
        Ok(response.map(|body| counted(body, record, |event| &mut event.received)))
    }

    fn check(&self, request: &Request<Incoming>) -> Result<(), Failure> {
        let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        self.allowed.check_hosts(target, request.headers())?;
        if request.method() == Method::CONNECT {
            self.allowed.check_unparseable("tunnel")?;
        }
        Ok(())
    }
}

fn decline_http2(headers: &mut HeaderMap) {
    let is_http2 =
        |value: &HeaderValue| value.as_bytes().to_ascii_lowercase().windows(2).any(|pair| pair == b"h2");
    if headers.get_all(UPGRADE).iter().any(is_http2) {
        for name in [UPGRADE.as_str(), CONNECTION.as_str(), "http2-settings"] {
            headers.remove(name);
        }
    }
}

fn counted(body: Incoming, record: &Arc<PendingEvent>, count: fn(&mut Event) -> &mut u64) -> Body {
    let record = record.clone();
    let body = body.inspect_frame(move |frame| {
        record.update(|event| *count(event) += frame.data_ref().map_or(0, |data| data.len() as u64));
    });
    body.boxed_unsync()
}

fn forbidden(failure: &Failure) -> Response<Body> {
    let body = Full::from(format!("thawbox: {failure}\n")).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = StatusCode::FORBIDDEN;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
