//! Serves one sandbox's look-ups and connections.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use thawbox_guest_protocol::network::{MAX_REQUEST, Reply, Request};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::mux::Channel;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, watch};

use crate::allowed::AllowedConnection;
use crate::dial::{Resolver, dial};
use crate::error::Failure;
use crate::event::{Event, Kind, PendingEvent, Recorder};
use crate::host::Host;
use crate::meter::{Meter, Metered};
use crate::sniff::{self, ClientHello, Protocol};
use crate::tls::{ALPN_HTTP2, CertificateAuthority, TrustStore, mirror};
use crate::transport::{Connection, Connections, Framing, Socket, relay};
use crate::{Error, Limits, Policy, Secret, Sink, UpstreamProxy, http, http2, lock};

/// The settings of an [`EgressProxy`].
pub struct Settings {
    /// The initial policy. [`EgressProxy::set_policy`] replaces it.
    pub policy: Policy,
    /// Substituted for their placeholders, only on connections that the policy inspects.
    pub secrets: Vec<Secret>,
    /// What the sandbox may use.
    pub limits: Limits,
    /// The HTTP proxy through which public destinations are reached.
    pub proxy: Option<UpstreamProxy>,
    /// Files of certificates to trust, beside this machine's.
    pub roots: Vec<PathBuf>,
    /// Receives every event.
    pub sink: Sink,
}

/// Checks and relays the outbound connections of one sandbox.
pub struct EgressProxy {
    /// The sandbox's open connections, including those to its forwarded ports.
    pub transport: Connections,
    policy: watch::Sender<Arc<Policy>>,
    secrets: Vec<Secret>,
    /// One for each connection that may still be opened.
    permits: Semaphore,
    meter: Mutex<Arc<Meter>>,
    limits: Limits,
    proxy: Option<UpstreamProxy>,
    resolver: Resolver,
    trust: TrustStore,
    /// Generated on first use.
    authority: Mutex<Option<Arc<CertificateAuthority>>>,
    recorder: Recorder,
}

impl EgressProxy {
    /// It does nothing on the network, and reads no file but the extra roots.
    pub fn new(Settings { policy, secrets, limits, proxy, roots, sink }: Settings) -> Result<Self, Error> {
        Ok(Self {
            transport: Connections::default(),
            policy: watch::Sender::new(Arc::new(policy)),
            secrets,
            permits: Semaphore::new(limits.connections),
            meter: Mutex::new(Arc::new(Meter::new(limits, 0))),
            limits,
            proxy,
            resolver: Resolver::new(),
            trust: TrustStore::new(&roots)?,
            authority: Mutex::default(),
            recorder: Recorder::new(sink),
        })
    }

    /// The state that a snapshot saves: the bytes used so far, and the certificate authority's key.
    pub fn export_state(&self) -> (u64, Option<String>) {
        (lock(&self.meter).used(), lock(&self.authority).as_ref().map(|authority| authority.key.clone()))
    }

    /// Restores what [`Self::export_state`] returned. Call it before the first connection.
    pub fn import_state(&self, used: u64, key: Option<&str>) -> Result<(), Error> {
        *lock(&self.meter) = Arc::new(Meter::new(self.limits, used));
        *lock(&self.authority) =
            key.map(|key| CertificateAuthority::new(Some(key)).map(Arc::new)).transpose()?;
        Ok(())
    }

    /// The events that are in progress, and so have not reached the sink yet.
    pub fn unfinished(&self) -> Vec<Event> {
        self.recorder.unfinished()
    }

    /// The bytes that this proxy has received from servers, and those that it has sent to them.
    pub fn bytes_transferred(&self) -> [u64; 2] {
        lock(&self.meter).bytes_transferred()
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.limits.connections - self.permits.available_permits()
    }

    /// Connections that the new policy does not allow on the same terms are reset.
    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(Arc::new(policy));
    }

    /// The CA certificate that the guest must trust, in PEM, if any rule inspects TLS.
    pub fn certificate(&self) -> Result<Option<String>, Error> {
        self.policy().inspects().then(|| Ok(self.authority()?.certificate.clone())).transpose()
    }

    /// Serves one vsock connection: answers its request, and then relays the TCP stream if it asked for one.
    pub async fn serve(&self, mut guest: Channel) {
        match receive(&mut (&mut guest).take(MAX_REQUEST)).await {
            Ok(Request::Lookup(name)) => send_last_reply(&mut guest, self.look_up(&name)).await,
            Ok(Request::Connect(host, port)) => self.connect(guest, Framing::Raw, &host, port).await,
            Ok(Request::ConnectFramed(host, port)) => self.connect(guest, Framing::Framed, &host, port).await,
            Err(error) => tracing::debug!(%error, "cannot read a guest's network request"),
        }
    }

    /// Only checks the policy. The name is resolved when a connection needs it.
    fn look_up(&self, name: &str) -> Reply {
        let record = self.recorder.begin(Kind::Lookup, name, None);
        let verdict = parse_host(name, &record).and_then(|host| self.policy().check_lookup(&host));
        match verdict {
            Ok(()) => Reply::Granted,
            Err(failure) => {
                record.fail(&failure);
                Reply::Refused
            }
        }
    }

    async fn connect(&self, mut guest: Channel, framing: Framing, host: &str, port: u16) {
        let record = self.recorder.begin(Kind::Connection, host, Some(port));
        let permit = self.permits.try_acquire();
        let opened = self.open(host, port, permit.is_ok(), &record).await;
        let Ok((allowed, socket)) = opened.inspect_err(|failure| record.fail(failure)) else {
            // Report the event before the guest is answered.
            drop(record);
            return send_last_reply(&mut guest, Reply::Refused).await;
        };
        let connection = self.transport.join(guest.clone(), framing, socket.clone());
        let server = Metered::new(socket, lock(&self.meter).clone(), record.clone());
        let carry = async {
            send(&mut guest, &Reply::Granted).await?;
            self.forward(&allowed, &connection, server).await
        };
        let carried = tokio::select! {
            biased;
            () = allowed.revoked() => Err(Failure::Revoked),
            carried = connection.carry(carry) => carried,
        };
        if let Err(failure) = carried {
            record.fail(&failure);
        }
        // Report the event and release the permit before the guest sees a reset.
        drop((record, permit));
        connection.close().await;
    }

    async fn open(
        &self,
        host: &str,
        port: u16,
        has_permit: bool,
        record: &Arc<PendingEvent>,
    ) -> Result<(AllowedConnection<'_>, Socket), Failure> {
        let host = parse_host(host, record)?;
        let policy = self.policy();
        let decision = policy.check(&host, port)?;
        if !has_permit {
            return Err(Failure::Limit("connections"));
        }
        lock(&self.meter).allowance()?;
        let (stream, address) =
            dial(&policy, self.proxy.as_ref(), &self.resolver, &host, port, decision).await?;
        record.update(|event| event.address = address);
        let allowed = AllowedConnection {
            policy: &self.policy,
            all_secrets: &self.secrets,
            recorder: &self.recorder,
            host,
            port,
            decision,
            address,
        };
        Ok((allowed, Socket::new(stream)))
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    fn authority(&self) -> Result<Arc<CertificateAuthority>, Error> {
        let mut authority = lock(&self.authority);
        let known = match authority.take() {
            Some(known) => known,
            None => Arc::new(CertificateAuthority::new(None)?),
        };
        Ok(authority.insert(known).clone())
    }

    /// Relays HTTP and inspected TLS request by request, and any other protocol as plain bytes.
    async fn forward(
        &self,
        allowed: &AllowedConnection<'_>,
        connection: &Connection,
        mut server: Metered,
    ) -> Result<(), Failure> {
        let mut guest = connection.guest.clone();
        let (protocol, unsent) = sniff::sniff(&mut guest, &mut server).await?;
        let guest = tokio::io::join(Cursor::new(unsent).chain(guest.clone()), guest);
        match &protocol {
            Protocol::Tls(ClientHello { server_name: Some(name), .. }) => {
                allowed.check_server_name("TLS server name", name)?
            }
            Protocol::Unparseable(what) => allowed.check_unparseable(what)?,
            _ => {}
        }
        let is_inspected = allowed.decision.inspects && matches!(protocol, Protocol::Tls(_));
        if protocol != Protocol::Http && !is_inspected {
            return Ok(relay(guest, server).await?);
        }
        let requests = async {
            let Protocol::Tls(hello) = &protocol else {
                return http::relay_requests(allowed, guest, server, false).await;
            };
            let server = self.trust.connect(&allowed.host, &hello.protocols, server).await;
            let server = server.map_err(Failure::Untrusted)?;
            let chosen = server.get_ref().1.alpn_protocol();
            let is_http2 = chosen == Some(ALPN_HTTP2);
            let authority = self.authority().map_err(std::io::Error::other)?;
            let (guest, server) = mirror(authority.accept(&allowed.host, chosen, guest).await?, server);
            if is_http2 {
                http2::relay_frames(allowed, guest, server).await
            } else {
                http::relay_requests(allowed, guest, server, true).await
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = requests => outcome,
            reset = connection.forward_guest_close() => Err(reset.into()),
        };
        match outcome {
            Ok(()) => Ok(connection.socket.send_fin()?),
            // The server has hung up instead of answering, and the guest is told just that.
            Err(Failure::NoResponse(_)) if connection.socket.has_received_fin() => {
                Ok(connection.guest.clone().shutdown().await.and(connection.socket.send_fin())?)
            }
            Err(failure) => Err(failure),
        }
    }
}

/// Parses the guest's text, and puts the host's canonical spelling in the event.
fn parse_host(text: &str, record: &PendingEvent) -> Result<Host, Failure> {
    let host = Host::parse(text).ok_or(Failure::InvalidHost)?;
    record.update(|event| event.host = host.to_string());
    Ok(host)
}

async fn send_last_reply(guest: &mut Channel, reply: Reply) {
    if let Err(error) = send(guest, &reply).await {
        tracing::debug!(%error, "the guest left before its network request was answered");
    }
}
