//! Serves one sandbox's look-ups and connections.

use std::io::Cursor;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use thawbox_protocol::link::Channel;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::network::{MAX_REQUEST, Reply, Request};
use tokio::io::{AsyncReadExt, copy_bidirectional_with_sizes};
use tokio::sync::{Semaphore, watch};

use crate::dial::{Resolver, dial};
use crate::error::Failure;
use crate::event::{Event, Kind, Record, Recorder};
use crate::host::Host;
use crate::meter::{Meter, Metered};
use crate::opening::{self, Speech};
use crate::policy::Permit;
use crate::tls::{Authority, Trust};
use crate::{Error, Limits, Policy, Proxy, Secret, Sink, http, lock};

const BUFFER: usize = 64 << 10;

/// What a gate begins with.
pub struct Settings {
    /// It can be replaced later.
    pub policy: Policy,
    /// Each is filled in only where the policy inspects.
    pub secrets: Vec<Secret>,
    /// What the sandbox may use.
    pub limits: Limits,
    /// What to go through.
    pub proxy: Option<Proxy>,
    /// Files of certificates to trust, beside this machine's.
    pub roots: Vec<PathBuf>,
    /// Hears of everything.
    pub sink: Sink,
}

/// One sandbox's way out.
pub struct Gate {
    policy: watch::Sender<Arc<Policy>>,
    secrets: Vec<Secret>,
    seats: Semaphore,
    meter: Mutex<Arc<Meter>>,
    limits: Limits,
    proxy: Option<Proxy>,
    resolver: Resolver,
    trust: Trust,
    /// It is made when it is first needed.
    authority: Mutex<Option<Arc<Authority>>>,
    recorder: Recorder,
}

/// A connection that has been allowed.
pub(crate) struct Passage<'a> {
    gate: &'a Gate,
    host: Host,
    port: u16,
    permit: Permit,
    address: Option<IpAddr>,
}

impl Gate {
    /// It does nothing on the network, and reads no file but the extra roots.
    pub fn new(Settings { policy, secrets, limits, proxy, roots, sink }: Settings) -> Result<Self, Error> {
        Ok(Self {
            policy: watch::Sender::new(Arc::new(policy)),
            secrets,
            seats: Semaphore::new(limits.connections),
            meter: Mutex::new(Arc::new(Meter::new(limits, 0))),
            limits,
            proxy,
            resolver: Resolver::new(),
            trust: Trust::new(&roots)?,
            authority: Mutex::default(),
            recorder: Recorder::new(sink),
        })
    }

    /// What another gate needs to carry on for this one: the bytes that have passed, and the authority's key.
    pub fn legacy(&self) -> (u64, Option<String>) {
        (lock(&self.meter).used(), lock(&self.authority).as_ref().map(|authority| authority.key.clone()))
    }

    /// Takes over a [`Self::legacy`], before the first connection.
    pub fn inherit(&self, used: u64, key: Option<&str>) -> Result<(), Error> {
        *lock(&self.meter) = Arc::new(Meter::new(self.limits, used));
        *lock(&self.authority) = key.map(|key| Authority::new(Some(key)).map(Arc::new)).transpose()?;
        Ok(())
    }

    /// The events that are under way, which the sink has yet to hear of.
    pub fn unfinished(&self) -> Vec<Event> {
        self.recorder.unfinished()
    }

    /// The bytes that this gate has received from servers, and those that it has sent to them.
    pub fn moved(&self) -> [u64; 2] {
        lock(&self.meter).moved()
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.limits.connections - self.seats.available_permits()
    }

    /// Connections that the new policy does not allow on the same terms are closed.
    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(Arc::new(policy));
    }

    /// What the guest has to trust, in PEM, if anything is inspected.
    pub fn certificate(&self) -> Result<Option<String>, Error> {
        self.policy().inspects().then(|| Ok(self.authority()?.certificate.clone())).transpose()
    }

    /// Answers the request with which a vsock connection begins, and carries what follows.
    pub async fn serve(&self, mut guest: Channel) {
        match receive(&mut (&mut guest).take(MAX_REQUEST)).await {
            Ok(Request::Lookup(name)) => {
                let reply = self.look_up(&name);
                // The guest may have left.
                let _ = send(&mut guest, &reply).await;
            }
            Ok(Request::Connect(host, port)) => self.connect(guest, &host, port).await,
            Err(_) => {}
        }
    }

    /// Nothing is resolved before a connection needs it.
    fn look_up(&self, name: &str) -> Reply {
        let record = self.recorder.begin(Kind::Lookup, name, None);
        let verdict = identify(name, &record).and_then(|host| self.policy().judge_lookup(&host));
        verdict.inspect_err(|failure| record.fail(failure)).map_or(Reply::Refused, |()| Reply::Granted)
    }

    async fn connect(&self, mut guest: Channel, host: &str, port: u16) {
        let record = self.recorder.begin(Kind::Connection, host, Some(port));
        let seat = self.seats.try_acquire();
        let opened = self.open(host, port, seat.is_ok(), &record).await;
        let Ok((passage, server)) = opened.inspect_err(|failure| record.fail(failure)) else {
            // It is on record before the guest hears.
            drop(record);
            return drop(send(&mut guest, &Reply::Refused).await);
        };
        let carried = tokio::select! {
            biased;
            () = passage.revoked() => Err(Failure::Revoked),
            carried = passage.carry(guest.clone(), server) => carried,
        };
        let is_revoked = matches!(carried.inspect_err(|failure| record.fail(failure)), Err(Failure::Revoked));
        drop((record, seat));
        if !is_revoked {
            guest.close().await;
        }
    }

    async fn open(
        &self,
        host: &str,
        port: u16,
        has_seat: bool,
        record: &Arc<Record>,
    ) -> Result<(Passage<'_>, Metered), Failure> {
        let (host, policy, meter) = (identify(host, record)?, self.policy(), lock(&self.meter).clone());
        let permit = policy.judge(&host, port)?;
        has_seat.then_some(()).ok_or(Failure::Limit("connections"))?;
        meter.allowance()?;
        let (stream, address) =
            dial(&policy, self.proxy.as_ref(), &self.resolver, (&host, port), permit).await?;
        record.note(|event| event.address = address);
        stream.set_nodelay(true)?;
        Ok((Passage { gate: self, host, port, permit, address }, Metered::new(stream, meter, record.clone())))
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    fn authority(&self) -> Result<Arc<Authority>, Error> {
        let mut authority = lock(&self.authority);
        let known = authority.take().map_or_else(|| Authority::new(None).map(Arc::new), Ok)?;
        Ok(authority.insert(known).clone())
    }
}

impl Passage<'_> {
    async fn carry(&self, mut guest: Channel, mut server: Metered) -> Result<(), Failure> {
        send(&mut guest, &Reply::Granted).await?;
        let (speech, unsent) = opening::listen(&mut guest, &mut server).await?;
        let end = guest.clone();
        let mut guest = tokio::io::join(Cursor::new(unsent).chain(guest.clone()), guest);
        match &speech {
            Speech::Tls(Some(name)) => self.check_claim("TLS server name", name)?,
            Speech::Obscure(what) => self.check_obscure(what)?,
            _ => {}
        }
        match speech {
            Speech::Http => http::carry(self, guest, server.ending_with(end), false).await,
            Speech::Tls(_) if self.permit.inspects => {
                let server = self
                    .gate
                    .trust
                    .connect(&self.host, server.ending_with(end))
                    .await
                    .map_err(Failure::Untrusted)?;
                let authority = self.gate.authority().map_err(std::io::Error::other)?;
                http::carry(self, authority.accept(&self.host, guest).await?, server, true).await
            }
            _ => {
                Ok(copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER, BUFFER).await.map(drop)?)
            }
        }
    }

    async fn revoked(&self) {
        let stands = |policy: &Policy| {
            let resolved = self.address.filter(|_| self.permit.address.is_none());
            let is_no_stricter = |new: Permit| {
                new.address == self.permit.address
                    && new.inspects <= self.permit.inspects
                    && new.is_for_one_name <= self.permit.is_for_one_name
            };
            policy.judge(&self.host, self.port).is_ok_and(is_no_stricter)
                && resolved
                    .is_none_or(|address| policy.judge_resolved(&self.host, address, self.port).is_ok())
        };
        // The sender outlives every passage.
        let _ = self.gate.policy.subscribe().wait_for(|policy| !stands(policy)).await;
    }

    pub fn check_claim(&self, what: &'static str, claim: &str) -> Result<(), Failure> {
        let is_fine = self.gate.policy().accepts_claim(&self.host, self.port, self.permit, claim);
        is_fine.then_some(()).ok_or_else(|| Failure::OtherName(what, claim.into()))
    }

    /// For what could name any host unseen.
    pub fn check_obscure(&self, what: &'static str) -> Result<(), Failure> {
        if self.permit.is_for_one_name { Err(Failure::Opaque(what)) } else { Ok(()) }
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.gate.secrets.iter().filter(|secret| secret.is_for(&self.host, self.port))
    }

    pub fn record(&self, kind: Kind) -> Arc<Record> {
        let record = self.gate.recorder.begin(kind, &self.host.to_string(), Some(self.port));
        record.note(|event| event.address = self.address);
        record
    }
}

/// From here on, the record has the host's one spelling.
fn identify(text: &str, record: &Record) -> Result<Host, Failure> {
    let host = Host::parse(text).ok_or(Failure::Nonsense)?;
    record.note(|event| event.host = host.to_string());
    Ok(host)
}
