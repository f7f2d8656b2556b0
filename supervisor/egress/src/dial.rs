//! Connects to a destination that has been allowed.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use thawbox_http_client::NoProxy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use url::Url;

use crate::error::Failure;
use crate::host::{Host, is_public};
use crate::policy::Decision;
use crate::{Error, Policy};

/// The timeout for a DNS lookup, for connecting to each address, and for the upstream proxy's response.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long an address has to itself before the next is tried beside it, as RFC 8305 advises.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;
const MAX_LOOKUPS: usize = 32;
const MAX_PROXY_RESPONSE: usize = 8 << 10;

/// An HTTP proxy that takes `CONNECT`. It is trusted to resolve names.
#[derive(Clone)]
pub struct UpstreamProxy {
    authority: String,
    /// The whole `Proxy-Authorization` header line, or an empty string.
    credentials: String,
    bypass: NoProxy,
}

impl FromStr for UpstreamProxy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "http" && url.path() == "/");
        let url = url.ok_or(Error::Proxy)?;
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or(Error::Proxy)?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let token = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let credentials =
            if pair == ":" { String::new() } else { format!("Proxy-Authorization: Basic {token}\r\n") };
        Ok(Self { authority: format!("{host}:{port}"), credentials, bypass: NoProxy::default() })
    }
}

impl UpstreamProxy {
    /// Has these hosts dialled directly. They are written as in `NO_PROXY`.
    pub fn except(self, hosts: &[String]) -> Self {
        Self { bypass: NoProxy::new(&hosts.join(",")), ..self }
    }

    async fn tunnel(&self, target: &str) -> io::Result<TcpStream> {
        let (mut stream, _) = connect_to_any(tokio::net::lookup_host(&self.authority).await?).await?;
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.credentials);
        stream.write_all(request.as_bytes()).await?;
        // Read byte by byte: whatever follows the response head comes from the server.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_RESPONSE {
            head.push(stream.read_u8().await?);
        }
        match String::from_utf8_lossy(&head)
            .split(' ')
            .nth(1)
            .and_then(|status| status.get(..3)?.parse().ok())
        {
            Some(200..300) if head.ends_with(b"\r\n\r\n") => Ok(stream),
            status => Err(io::Error::other(format!("the proxy answered {}", status.unwrap_or(0_u16)))),
        }
    }
}

/// Resolves one sandbox's names. A guest can choose a name whose servers never answer, and a look-up cannot be
/// cancelled, so none takes a thread of the runtime's pool, which all sandboxes of a server need.
pub(crate) struct Resolver(Arc<Semaphore>);

impl Resolver {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LOOKUPS)))
    }

    async fn resolve(&self, target: String) -> io::Result<Vec<IpAddr>> {
        let permit = self.0.clone().acquire_owned().await.map_err(io::Error::other)?;
        let (sender, answer) = oneshot::channel();
        thread::Builder::new().spawn(move || {
            // The receiver is gone if the lookup has timed out.
            let _ = sender.send(target.to_socket_addrs());
            drop(permit);
        })?;
        Ok(answer.await.map_err(io::Error::other)??.map(|found| found.ip().to_canonical()).collect())
    }
}

/// Returns the connection, and the address that was checked and dialled unless that is left to the proxy.
pub(crate) async fn dial(
    policy: &Policy,
    proxy: Option<&UpstreamProxy>,
    resolver: &Resolver,
    host: &Host,
    port: u16,
    decision: Decision,
) -> Result<(TcpStream, Option<IpAddr>), Failure> {
    if let Some(proxy) = proxy
        .filter(|proxy| decision.address.is_none_or(is_public) && !proxy.bypass.matches(&host.to_string()))
    {
        let target = decision.address.map_or(host.clone(), Host::Address).with_port(port);
        return Ok((with_timeout(proxy.tunnel(&target)).await?, None));
    }
    let addresses = match decision.address {
        Some(address) => vec![address],
        None => with_timeout(resolver.resolve(host.with_port(port))).await?,
    };
    // An address that the policy supplied has been checked already.
    let check = |address| {
        if decision.address.is_some() { Ok(()) } else { policy.check_resolved(host, address, port) }
    };
    if let Some(first) =
        addresses.first().filter(|_| addresses.iter().all(|address| check(*address).is_err()))
    {
        check(*first)?;
    }
    let allowed = addresses.into_iter().filter(|address| check(*address).is_ok());
    let (stream, address) = connect_to_any(allowed.map(|address| SocketAddr::new(address, port))).await?;
    Ok((stream, Some(address.ip())))
}

/// Returns the first connection that is made. An address that does not answer holds up the next only for a moment.
async fn connect_to_any(addresses: impl Iterator<Item = SocketAddr>) -> io::Result<(TcpStream, SocketAddr)> {
    let mut addresses = interleave_families(addresses).take(MAX_ADDRESSES).peekable();
    let mut attempts = JoinSet::new();
    let mut failure = io::ErrorKind::HostUnreachable.into();
    loop {
        if let Some(address) = addresses.next() {
            attempts.spawn(async move {
                with_timeout(TcpStream::connect(address)).await.map(|stream| (stream, address))
            });
        }
        let ended = tokio::select! {
            ended = attempts.join_next() => ended,
            () = sleep(ATTEMPT_DELAY), if addresses.peek().is_some() => continue,
        };
        match ended.ok_or(failure)?? {
            Ok(connected) => return Ok(connected),
            Err(error) => failure = error,
        }
    }
}

/// Takes turns between IPv4 and IPv6, since either may be broken.
fn interleave_families(addresses: impl Iterator<Item = SocketAddr>) -> impl Iterator<Item = SocketAddr> {
    let mut seen = [0, 0];
    let mut ranked: Vec<_> = addresses
        .map(|address| {
            seen[usize::from(address.is_ipv6())] += 1;
            (seen[usize::from(address.is_ipv6())], address)
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address)
}

async fn with_timeout<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, step).await?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Rule;

    #[tokio::test]
    async fn an_address_that_never_answers_is_overtaken() {
        let bind = |address: &str| std::net::TcpListener::bind(address).unwrap();
        let (silent, working) = (bind("127.0.0.1:0"), bind("127.0.0.1:0"));
        let addresses = [&silent, &working].map(|listener| listener.local_addr().unwrap());
        // With its queue full, it drops further packets.
        rustix::net::listen(&silent, 0).unwrap();
        let _queued = TcpStream::connect(addresses[0]).await.unwrap();
        let overtaken = timeout(TIMEOUT - ATTEMPT_DELAY, connect_to_any(addresses.into_iter())).await;
        let (_, address) = overtaken.expect("it has waited for the first address to fail").unwrap();
        assert_eq!(address, addresses[1]);
    }

    #[tokio::test]
    async fn a_host_that_bypasses_the_proxy_is_resolved_and_checked_here() {
        let mut policy = Policy::default();
        let host = Host::parse("localhost").unwrap();
        policy.allow(Rule::allowing("localhost:1").unwrap(), false);
        let proxy = "http://127.0.0.1:1".parse::<UpstreamProxy>().unwrap().except(&["localhost".into()]);
        let dialled =
            dial(&policy, Some(&proxy), &Resolver::new(), &host, 1, policy.check(&host, 1).unwrap()).await;
        assert!(matches!(dialled, Err(Failure::NotPublic(..))), "{dialled:?}");
    }

    #[test]
    fn a_name_is_resolved_and_checked_without_the_runtimes_pool() {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build();
        let runtime = runtime.unwrap();
        let (_release, held) = mpsc::channel::<()>();
        runtime.spawn_blocking(move || held.recv());

        let mut policy = Policy::default();
        let host = Host::parse("localhost").unwrap();
        policy.allow(Rule::allowing("localhost:1").unwrap(), false);
        let decision = policy.check(&host, 1).unwrap();
        let dialled = runtime.block_on(dial(&policy, None, &Resolver::new(), &host, 1, decision));
        assert!(matches!(dialled, Err(Failure::NotPublic(..))), "{dialled:?}");
    }
}
