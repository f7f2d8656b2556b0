//! Brings each request to the server that has what it is for, in one hop, and has it wait while that is moving.

mod gather;
mod locate;
mod resend;
mod serve;
mod subject;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use thawbox_cluster::Stored;
use thawbox_cluster::objects::SandboxSpec;
use thawbox_cluster::placement::Needs;
use thawbox_egress::transport::Socket;
use thawbox_protocol::lock;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::resend::Resendable;
use self::subject::{Subject, needs_of_new};
use crate::cluster::catalog::Catalog;
use crate::cluster::claims::ClaimKey;
use crate::cluster::context::{Context, Peer};
use crate::cluster::peers;
use crate::cluster::transfers::Transfers;
use crate::envd::{ACCESS_TOKEN, has_token, signer};
use crate::error::{ApiError, Reroute};
use crate::http::body::{self, MAX_JSON, Query};
use crate::http::proxy::Exchange;
use crate::http::{Caller, PublicCaller};
use crate::limits::{ConnectionPermit, TokenBucket};
use crate::sandboxes::tokens;
use crate::state::Server;

use self::locate::Place;

/// How long a request waits for a server, which is longer than the others take to give one up by default.
const WAIT: Duration = Duration::from_secs(120);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
/// How much is kept of the body of a request into a guest. Nobody has checked its token yet.
const GUEST_BODY_ROOM: usize = 16 << 10;
/// How many sandboxes that are not in the copy are looked up at once, so that no flood of ids reaches Kubernetes.
const MAX_LOOKUPS: usize = 8;
/// Each is stored in Kubernetes, even if its request then fails.
const NEW_KEYS_PER_SECOND: u32 = 20;

/// Answers a request of this client as a single host would.
type Here<'a> = dyn Fn(Request, SocketAddr) -> BoxFuture<'a, Response> + Sync + 'a;

/// Whom a listener is for.
pub enum Entrance {
    Clients(Arc<Gateway>),
    Peers(Arc<Gateway>),
}

pub struct Gateway {
    server: Arc<Server>,
    context: Arc<Context>,
    transfers: Arc<Transfers>,
    catalog: Arc<Catalog>,
    lookups: Semaphore,
    /// By tenant.
    new_keys: Mutex<HashMap<String, TokenBucket>>,
}

/// One client's request, and what its attempts have found.
struct Journey<'a> {
    request: Resendable,
    client: SocketAddr,
    socket: &'a Socket,
    /// Those of a new sandbox.
    needs: Needs,
    /// The ids of the servers that have declined it, or could not be reached.
    declined: HashSet<String>,
    /// Until a server has said that it does not have the subject.
    trusts_copy: bool,
}

impl Entrance {
    pub async fn answer<'a>(
        &self,
        mut request: Request,
        from: SocketAddr,
        socket: &Socket,
        here: &Here<'a>,
    ) -> Response {
        match self {
            Self::Clients(gateway) => {
                let mut response = gateway.route(request, from, socket, here).await.into_response();
                // The client's next request then goes to a pod that stays.
                if gateway.context.is_draining() && !response.status().is_informational() {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                response
            }
            Self::Peers(gateway) => {
                let Some(client) = peers::take_client(&mut request) else {
                    return gateway.answer_call(request).await.into_response();
                };
                request.headers_mut().remove(header::EXPECT);
                let subject = gateway.subject_of(&request).await;
                let mut response = gateway.serve(&subject, request, client, here).await.into_response();
                peers::add_notes(&mut response);
                response
            }
        }
    }
}

impl Gateway {
    pub fn new(server: &Arc<Server>, transfers: &Arc<Transfers>, catalog: Arc<Catalog>) -> Self {
        Self {
            server: server.clone(),
            context: transfers.context.clone(),
            transfers: transfers.clone(),
            catalog,
            lookups: Semaphore::new(MAX_LOOKUPS),
            new_keys: Mutex::default(),
        }
    }

    fn subject_of(&self, request: &Request) -> impl Future<Output = Subject> + Send + use<'_> {
        let subject = Subject::of(&self.server, request);
        let signed =
            matches!(subject, Subject::SignedUrl).then(|| (request.method().clone(), request.uri().clone()));
        async move {
            let Some((method, uri)) =
                signed.filter(|(_, uri)| Query::of(uri.query()).take("signature").is_some())
            else {
                return subject;
            };
            let find = || {
                signer(
                    &method,
                    &uri,
                    || self.context.sandboxes.filter(|_| true),
                    |object| self.token_of(object),
                )
            };
            if find().is_err() {
                self.context.catch_up().await;
            }
            find().map_or(Subject::Anything, |object| Subject::Guest(object.name.clone()))
        }
    }

    fn token_of(&self, object: &Stored<SandboxSpec>) -> String {
        tokens::access_token(&self.server.tenants, &object.name, &object.spec.salt)
    }

    async fn route(
        &self,
        request: Request,
        client: SocketAddr,
        socket: &Socket,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        let subject = self.subject_of(&request).await;
        if let Subject::Anything | Subject::SignedUrl = subject {
            return Ok(here(request, client).await);
        }
        let connection =
            request.extensions().get::<Arc<ConnectionPermit>>().cloned().ok_or_else(ApiError::failed)?;
        // An anonymous connection can be evicted while it waits.
        let known = match &subject {
            Subject::Guest(id) => self
                .context
                .sandboxes
                .get(id)
                .filter(|object| has_token(request.headers(), ACCESS_TOKEN, &self.token_of(object))),
            _ => None,
        };
        if let Some(tenant) = subject.tenant().or(known.as_ref().map(|object| &*object.spec.tenant)) {
            self.server.limits.assign(tenant, false, &connection);
        }
        let room = if let Subject::Guest(_) = subject { GUEST_BODY_ROOM } else { MAX_JSON };
        let mut journey = Journey {
            request: Resendable::new(request, room),
            client,
            socket,
            needs: Needs::default(),
            declined: HashSet::new(),
            trusts_copy: true,
        };
        match &subject {
            Subject::Measurements => return Ok(self.gather_measurements(&journey, here).await),
            Subject::Pools => return Ok(self.gather_pools(&journey, here).await),
            Subject::New(tenant) | Subject::Claimed(ClaimKey { tenant, key: Some(_) }) => {
                let body = journey.request.attempt().ok_or_else(ApiError::failed)?.into_body();
                let body =
                    timeout(body::TIMEOUT, to_bytes(body, MAX_JSON)).await.map_err(|_| body::too_slow())?;
                let body = body.map_err(|_| body::too_large(MAX_JSON))?;
                journey.needs = needs_of_new(&self.server, &self.catalog, tenant, &body);
            }
            _ => {}
        }
        if let Subject::Claimed(key) = &subject
            && self.context.claims.get(&key.name(&self.context)).is_none()
            && !lock(&self.new_keys)
                .entry(key.tenant.clone())
                .or_default()
                .take(NEW_KEYS_PER_SECOND, Instant::now())
        {
            return Err(ApiError::full(format!(
                "you may name at most {NEW_KEYS_PER_SECOND} new sessions and idempotency keys a second"
            )));
        }
        let response = self.deliver(&subject, journey, here).await?;
        if let Some(Caller(tenant)) = response.extensions().get() {
            self.server.limits.assign(
                tenant,
                response.extensions().get::<PublicCaller>().is_some(),
                &connection,
            );
        }
        Ok(response)
    }

    async fn deliver(
        &self,
        subject: &Subject,
        mut journey: Journey<'_>,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        let deadline = Instant::now() + WAIT;
        let mut backoff = Duration::from_millis(2);
        let mut refusal = None;
        loop {
            let server = match self.locate(subject, &journey).await? {
                Place::Server(server) => server,
                Place::Anywhere => {
                    return Ok(
                        here(journey.request.attempt().ok_or_else(ApiError::moved)?, journey.client).await
                    );
                }
                Place::Nowhere => {
                    return refusal
                        .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no server is ready"));
                }
            };
            let response = if server.name == self.context.membership.id {
                let request = journey.request.attempt().ok_or_else(ApiError::moved)?;
                self.serve(subject, request, journey.client, here).await
            } else {
                self.forward(&server, subject, &journey).await
            };
            let response = response.into_response();
            match response.extensions().get::<Reroute>() {
                None => return Ok(response),
                Some(_) if Instant::now() > deadline => return Ok(response),
                Some(Reroute::Declined) => {
                    journey.declined.insert(server.name.clone());
                    let (head, body) = response.into_parts();
                    refusal = Some(Response::from_parts(
                        head,
                        Body::from(to_bytes(body, MAX_JSON).await.unwrap_or_default()),
                    ));
                }
                Some(Reroute::Moved) => {
                    drop(response);
                    sleep(backoff).await;
                    backoff = LONGEST_BACKOFF.min(2 * backoff);
                }
            }
            journey.trusts_copy = false;
        }
    }

    async fn forward(
        &self,
        server: &Peer,
        subject: &Subject,
        journey: &Journey<'_>,
    ) -> Result<Response, ApiError> {
        let mut request = journey.request.attempt_elsewhere().ok_or_else(ApiError::moved)?;
        let exchange = Exchange::begin(&mut request, journey.socket.clone());
        self.context.count("forwarded");
        let was_sent = tokio::select! {
            sent = self.context.peers.forward(server, request, journey.client) => match sent {
                Ok(response) => return exchange.finish(response, ()),
                Err(error) => {
                    tracing::debug!(pod = server.spec.pod, ?error, "cannot forward a request");
                    !error.is_connect()
                }
            },
            () = self.context.membership.gone(&server.name), if server.spec.ready => true,
        };
        if was_sent && !subject.is_safe_to_repeat(&journey.request.head) {
            let message =
                "the server that had the request has failed, and may or may not have carried it out";
            return Err(ApiError::new(StatusCode::BAD_GATEWAY, message));
        }
        Err(ApiError::moved())
    }
}
