//! Carries HTTP/1 a request at a time, so that each can be checked, completed and recorded.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, HOST, HeaderValue, UPGRADE};
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::error::Failure;
use crate::event::{Event, Kind, Record, shorten};
use crate::gate::Passage;
use crate::lock;

/// It bounds a message's head too.
const BUFFER: usize = 128 << 10;
const MAX_HEADERS: usize = 500;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

struct Relay<'a> {
    passage: &'a Passage<'a>,
    is_tls: bool,
    sender: tokio::sync::Mutex<SendRequest<Body>>,
    /// Whether the latest request asks for another protocol.
    may_switch: AtomicBool,
    /// The two ends, once the server has agreed.
    switched: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

pub async fn carry(
    passage: &Passage<'_>,
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    upstream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_tls: bool,
) -> Result<(), Failure> {
    let mut outward = client::Builder::new();
    outward.max_headers(MAX_HEADERS);
    let outward = outward.preserve_header_case(true).max_buf_size(BUFFER).handshake(TokioIo::new(upstream));
    let (sender, outward) = outward.await.map_err(io::Error::other)?;
    let (may_switch, switched) = Default::default();
    let relay = Relay { passage, is_tls, sender: sender.into(), may_switch, switched };
    {
        let mut inward = server::Builder::new();
        inward.max_headers(MAX_HEADERS);
        inward.preserve_header_case(true).max_buf_size(BUFFER).half_close(true).auto_date_header(false);
        let service = service_fn(|request| relay.answer(request));
        let mut inward = pin!(inward.serve_connection(TokioIo::new(guest), service).with_upgrades());
        let served = tokio::select! {
            biased;
            served = &mut inward => served,
            _ = outward.with_upgrades() => {
                // It would turn the answer's `Connection: upgrade` into `close`.
                if !relay.may_switch.load(Ordering::Relaxed) {
                    inward.as_mut().graceful_shutdown();
                }
                inward.await
            }
        };
        served.map_err(|error| match error.is_parse() {
            true => Failure::Malformed(error),
            false => io::Error::other(error).into(),
        })?;
    }
    let Some((inward, outward)) = lock(&relay.switched).take() else { return Ok(()) };
    let (inward, outward) = tokio::try_join!(inward, outward).map_err(io::Error::other)?;
    Ok(tokio::io::copy_bidirectional(&mut TokioIo::new(inward), &mut TokioIo::new(outward))
        .await
        .map(drop)?)
}

impl Relay<'_> {
    /// If the server hangs up, so does this, and the client may try again as it would have.
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let record = self.passage.record(Kind::Request);
        record.note(|event| {
            (event.method, event.path) =
                (Some(shorten(request.method().as_str())), Some(shorten(request.uri().path())));
        });
        let response = match self.forward(request, &record).await.inspect_err(|failure| record.fail(failure))
        {
            Err(failure) if failure.is_denial() => refusal(&failure),
            outcome => outcome?,
        };
        record.note(|event| event.status = Some(response.status().as_u16()));
        Ok(response)
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        record: &Arc<Record>,
    ) -> Result<Response<Body>, Failure> {
        self.check(&request)?;
        let secrets = self.passage.secrets().filter(|_| self.is_tls && request.method() != Method::TRACE);
        Vec::from_iter(secrets).into_iter().for_each(|secret| secret.fill_in(request.headers_mut()));
        let may_switch = request.headers().contains_key(UPGRADE) || request.method() == Method::CONNECT;
        self.may_switch.store(may_switch, Ordering::Relaxed);
        let (inward, tunnels) = (upgrade::on(&mut request), request.method() == Method::CONNECT);

        let request = request.map(|body| counted(body, record, |event| &mut event.sent));
        let mut sender = self.sender.lock().await;
        sender.ready().await.map_err(io::Error::other)?;
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS || (tunnels && response.status().is_success())
        {
            *lock(&self.switched) = Some((inward, upgrade::on(&mut response)));
        } else {
            self.may_switch.store(false, Ordering::Relaxed);
        }
        Ok(response.map(|body| counted(body, record, |event| &mut event.received)))
    }

    /// A server may go by any `Host` header, or by an absolute target, so all of them count.
    fn check(&self, request: &Request<Incoming>) -> Result<(), Failure> {
        let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        for claim in request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes).chain(target) {
            let text = String::from_utf8_lossy(claim);
            let authority = Authority::try_from(claim).ok().filter(|_| !text.contains('@'));
            self.passage.check_claim("HTTP host", authority.as_ref().map_or(&text, Authority::host))?;
        }
        let hides_hosts =
            |value: &HeaderValue| value.as_bytes().to_ascii_lowercase().windows(2).any(|pair| pair == b"h2");
        if request.headers().get_all(UPGRADE).iter().any(hides_hosts) {
            self.passage.check_obscure("HTTP/2")?;
        }
        if request.method() == Method::CONNECT {
            self.passage.check_obscure("tunnel")?;
        }
        Ok(())
    }
}

fn counted(body: Incoming, record: &Arc<Record>, count: fn(&mut Event) -> &mut u64) -> Body {
    let record = record.clone();
    let body = body.inspect_frame(move |frame| {
        record.note(|event| *count(event) += frame.data_ref().map_or(0, |data| data.len() as u64));
    });
    body.boxed_unsync()
}

fn refusal(failure: &Failure) -> Response<Body> {
    let body = Full::from(format!("thawbox: {failure}\n")).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = StatusCode::FORBIDDEN;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
