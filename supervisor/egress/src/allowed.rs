//! A connection that the policy has allowed, and the checks that apply for as long as it is open.

use std::net::IpAddr;
use std::sync::Arc;

use hyper::Method;
use hyper::header::{HOST, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use tokio::sync::watch;

use crate::error::Failure;
use crate::event::{Kind, PendingEvent, Recorder, truncate};
use crate::host::Host;
use crate::policy::Decision;
use crate::{Policy, Secret};

pub struct AllowedConnection<'a> {
    /// The sandbox's current policy.
    pub policy: &'a watch::Sender<Arc<Policy>>,
    /// All the secrets in the sandbox's settings, whatever their destinations.
    pub all_secrets: &'a [Secret],
    pub recorder: &'a Recorder,
    pub host: Host,
    pub port: u16,
    pub decision: Decision,
    /// The address that was dialled, unless the upstream proxy chose it.
    pub address: Option<IpAddr>,
}

impl AllowedConnection<'_> {
    /// Returns once a new policy denies the connection, or allows it only on stricter terms.
    pub async fn revoked(&self) {
        let is_still_allowed = |policy: &Policy| {
            let resolved = self.address.filter(|_| self.decision.address.is_none());
            let is_no_stricter = |new: Decision| {
                new.address == self.decision.address
                    && new.inspects <= self.decision.inspects
                    && new.pins_server_name <= self.decision.pins_server_name
            };
            policy.check(&self.host, self.port).is_ok_and(is_no_stricter)
                && resolved
                    .is_none_or(|address| policy.check_resolved(&self.host, address, self.port).is_ok())
        };
        // This cannot fail, since `self` borrows the sender.
        let _ = self.policy.subscribe().wait_for(|policy| !is_still_allowed(policy)).await;
    }

    /// Checks a name from TLS's SNI or from an HTTP request. `what` says which, for the error.
    pub fn check_server_name(&self, what: &'static str, name: &str) -> Result<(), Failure> {
        let is_accepted =
            self.policy.borrow().accepts_server_name(&self.host, self.port, self.decision, name);
        if is_accepted { Ok(()) } else { Err(Failure::NameMismatch(what, name.into())) }
    }

    /// Refuses traffic whose server name cannot be read, if the connection is pinned to one name.
    pub fn check_unparseable(&self, what: &'static str) -> Result<(), Failure> {
        if self.decision.pins_server_name { Err(Failure::Unparseable(what)) } else { Ok(()) }
    }

    /// Checks the hosts that a request names. A server may go by any `Host` header, or by the target's `authority`.
    pub fn check_hosts(&self, authority: Option<&[u8]>, headers: &HeaderMap) -> Result<(), Failure> {
        for server_name in headers.get_all(HOST).iter().map(HeaderValue::as_bytes).chain(authority) {
            let text = String::from_utf8_lossy(server_name);
            let authority = Authority::try_from(server_name).ok().filter(|_| !text.contains('@'));
            self.check_server_name("HTTP host", authority.as_ref().map_or(&text, Authority::host))?;
        }
        Ok(())
    }

    /// Puts the secrets that this destination may be sent in a request that goes over TLS.
    pub fn add_secrets(&self, method: &Method, headers: &mut HeaderMap) -> Result<(), Failure> {
        // The response would echo them to the guest.
        if method.as_str().eq_ignore_ascii_case("TRACE") {
            return Ok(());
        }
        self.policy.borrow().credentials.apply(self.all_secrets, &self.host, self.port, headers)
    }

    /// Begins the event of an HTTP request on this connection. `path` has no query.
    pub fn begin_request(&self, method: &str, path: &str) -> Arc<PendingEvent> {
        let record = self.recorder.begin(Kind::Request, &self.host.to_string(), Some(self.port));
        record.update(|event| {
            event.address = self.address;
            event.method = Some(truncate(method));
            event.path = Some(truncate(path));
        });
        record
    }
}
