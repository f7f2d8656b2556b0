//! Connects to a destination that has been allowed.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use url::Url;

use crate::error::Failure;
use crate::host::{Host, is_public};
use crate::policy::Permit;
use crate::{Error, Policy};

/// For each address, and for a proxy's answer.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4;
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

/// Returns the connection, and the address that was checked and dialled unless that is left to the proxy.
pub(crate) async fn dial(
    policy: &Policy,
    proxy: Option<&Proxy>,
    (host, port): (&Host, u16),
    permit: Permit,
) -> Result<(TcpStream, Option<IpAddr>), Failure> {
    if let Some(proxy) = proxy.filter(|_| permit.address.is_none_or(is_public)) {
        let target = permit.address.map_or(host.clone(), Host::Address).with_port(port);
        return Ok((patiently(proxy.tunnel(&target)).await?, None));
    }
    let addresses = match permit.address {
        Some(address) => vec![address],
        None => patiently(lookup_host(host.with_port(port)))
            .await?
            .map(|found| found.ip().to_canonical())
            .collect(),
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
