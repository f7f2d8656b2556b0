//! Connects to a destination that has been allowed.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use url::Url;

use crate::error::Failure;
use crate::host::{Host, is_public};
use crate::policy::Permit;
use crate::{Error, Policy};

/// For each address, and for a proxy's answer.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4;
const MAX_LOOKUPS: usize = 32;
const MAX_PROXY_ANSWER: usize = 8 << 10;

/// An HTTP proxy that takes `CONNECT`. It is trusted to resolve names.
#[derive(Clone)]
pub struct Proxy {
    authority: String,
    /// A whole header, or nothing.
    credentials: String,
}

impl FromStr for Proxy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "http" && url.path() == "/");
        let url = url.ok_or(Error::Proxy)?;
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or(Error::Proxy)?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let token = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let credentials =
            if pair == ":" { String::new() } else { format!("Proxy-Authorization: Basic {token}\r\n") };
        Ok(Self { authority: format!("{host}:{port}"), credentials })
    }
}

impl Proxy {
    async fn tunnel(&self, target: &str) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.authority).await?;
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.credentials);
        stream.write_all(request.as_bytes()).await?;
        // What follows the head is the server's.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_ANSWER {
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
        let seat = self.0.clone().acquire_owned().await.map_err(io::Error::other)?;
        let (sender, answer) = oneshot::channel();
        thread::Builder::new().spawn(move || drop((sender.send(target.to_socket_addrs()), seat)))?;
        Ok(answer.await.map_err(io::Error::other)??.map(|found| found.ip().to_canonical()).collect())
    }
}

/// Returns the connection, and the address that was checked and dialled unless that is left to the proxy.
pub(crate) async fn dial(
    policy: &Policy,
    proxy: Option<&Proxy>,
    resolver: &Resolver,
    (host, port): (&Host, u16),
    permit: Permit,
) -> Result<(TcpStream, Option<IpAddr>), Failure> {
    if let Some(proxy) = proxy.filter(|_| permit.address.is_none_or(is_public)) {
        let target = permit.address.map_or(host.clone(), Host::Address).with_port(port);
        return Ok((patiently(proxy.tunnel(&target)).await?, None));
    }
    let addresses = match permit.address {
        Some(address) => vec![address],
        None => patiently(resolver.resolve(host.with_port(port))).await?,
    };
    let judge =
        |address| permit.address.map_or_else(|| policy.judge_resolved(host, address, port), |_| Ok(()));
    let mut failure = addresses.first().and_then(|first| judge(*first).err());
    for address in
        alternate(addresses.into_iter().filter(|address| judge(*address).is_ok())).take(MAX_ADDRESSES)
    {
        match patiently(TcpStream::connect(SocketAddr::new(address, port))).await {
            Ok(stream) => return Ok((stream, Some(address))),
            Err(error) => failure = Some(error.into()),
        }
    }
    Err(failure.unwrap_or(Failure::Broken(io::ErrorKind::HostUnreachable.into())))
}

/// Takes turns between IPv4 and IPv6, since either may be broken.
fn alternate(addresses: impl Iterator<Item = IpAddr>) -> impl Iterator<Item = IpAddr> {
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

async fn patiently<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PATIENCE, step).await?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Rule;

    #[test]
    fn a_name_is_resolved_and_judged_without_the_runtimes_pool() {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build();
        let (runtime, (_release, held)) = (runtime.unwrap(), mpsc::channel::<()>());
        runtime.spawn_blocking(move || held.recv());

        let (mut policy, host) = (Policy::default(), Host::parse("localhost").unwrap());
        policy.allow(Rule::allowing("localhost:1").unwrap(), false);
        let permit = policy.judge(&host, 1).unwrap();
        let dialled = runtime.block_on(dial(&policy, None, &Resolver::new(), (&host, 1), permit));
        assert!(matches!(dialled, Err(Failure::NotPublic(..))), "{dialled:?}");
    }
}
