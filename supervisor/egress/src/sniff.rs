//! Detects a connection's protocol from its first bytes.
//!
//! Meanwhile the server's bytes are relayed, for protocols in which it speaks first. Bytes that cannot be TLS or
//! HTTP are forwarded at once.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};
use tokio_rustls::rustls::server::Acceptor;

use crate::error::Failure;
use crate::meter::Metered;
use crate::transport::{GuestStream, RESET_TIMEOUT};

/// How long text that may become a request line is held back, counted from its first byte.
const REQUEST_LINE_WAIT: Duration = Duration::from_millis(250);
/// The longest first line, or TLS ClientHello.
pub const MAX_SNIFF_BYTES: usize = 64 << 10;
const STEP: usize = 4096;

#[derive(Debug, PartialEq)]
pub enum Protocol {
    Tls(ClientHello),
    Http,
    Other,
    /// TLS or HTTP that cannot be read, or some of which has been passed on before it was recognised.
    Unparseable(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct ClientHello {
    pub server_name: Option<String>,
    /// What it offers by ALPN.
    pub protocols: Vec<Vec<u8>>,
}

/// The protocol is not known yet. Says what may be done with the bytes so far.
#[derive(Debug, PartialEq)]
pub enum NeedMore {
    /// They may begin a ClientHello, and must be held back.
    ClientHello,
    /// They may begin a request line, and are forwarded unless that is recognised soon.
    Text,
    /// They are forwarded at once, though their first line has not ended.
    Binary,
}

/// Returns the protocol, and the bytes that have been read from the guest but not forwarded.
pub async fn sniff(guest: &mut GuestStream, server: &mut Metered) -> Result<(Protocol, Vec<u8>), Failure> {
    let mut buffered = Vec::new();
    let mut forwarded = 0;
    let mut from_server = vec![0; STEP];
    let mut pending = NeedMore::ClientHello;
    let mut server_is_open = true;
    let mut held_since = None;
    loop {
        buffered.reserve(STEP);
        if pending == NeedMore::Text && forwarded < buffered.len() {
            held_since.get_or_insert_with(Instant::now);
        } else {
            held_since = None;
        }
        let deadline = held_since.unwrap_or_else(Instant::now) + REQUEST_LINE_WAIT;
        let should_forward = tokio::select! {
            // Read the guest first: if it has sent data and closed, a write to it would fail and lose that data.
            biased;
            read = guest.read_buf(&mut buffered) => match (read?, classify(&buffered)) {
                (_, Ok(Protocol::Http | Protocol::Tls(_))) if forwarded > 0 => {
                    return Ok((Protocol::Unparseable("slow beginning"), buffered.split_off(forwarded)));
                }
                (_, Ok(protocol)) => return Ok((protocol, buffered.split_off(forwarded))),
                (0, Err(_)) => return Ok((Protocol::Other, buffered.split_off(forwarded))),
                (_, Err(need_more)) => {
                    pending = need_more;
                    pending == NeedMore::Binary
                }
            },
            () = sleep_until(deadline), if held_since.is_some() => true,
            read = server.read(&mut from_server), if server_is_open => {
                let length = read?;
                server_is_open = length > 0;
                if server_is_open {
                    guest.write_all(&from_server[..length]).await?;
                } else {
                    guest.shutdown().await?;
                }
                false
            }
        };
        if should_forward {
            if let Err(error) = server.write_all(&buffered[forwarded..]).await {
                // Relay any error message that the server sent before it stopped reading. The write's error is the
                // one to report.
                let _ = tokio::time::timeout(RESET_TIMEOUT, tokio::io::copy(server, guest)).await;
                return Err(error.into());
            }
            forwarded = buffered.len();
        }
    }
}

pub fn classify(buffered: &[u8]) -> Result<Protocol, NeedMore> {
    match buffered {
        [0x16, 3, ..] => return client_hello(buffered),
        // Some servers take any small version, or a warning before the ClientHello.
        [0x16, ..16, _, _, _, 1, ..] | [0x15, ..16, _, 0, 2, ..] => {
            return Ok(Protocol::Unparseable("TLS ClientHello"));
        }
        [0x15 | 0x16, ..] if buffered.len() < 6 => return Err(NeedMore::Text),
        _ => {}
    }
    // Servers skip empty lines before a request.
    let text = buffered.trim_ascii_start();
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let is_whole = line.len() < text.len() || buffered.len() >= MAX_SNIFF_BYTES;
    let words: Vec<_> = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let is_method = |word: &[u8]| word.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte));
    let is_version = |word: &&[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
    let is_target = |word: &[u8]| word.starts_with(b"/") || word.windows(3).any(|part| part == b"://");
    match words[..] {
        [b"PRI", b"*", version] if is_version(&version) => Ok(Protocol::Unparseable("HTTP/2")),
        [method, _, version] if is_method(method) && is_version(&version) => Ok(Protocol::Http),
        _ if !is_whole && line.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) => {
            Err(NeedMore::Text)
        }
        _ if !is_whole => Err(NeedMore::Binary),
        // Lenient servers take these for requests too.
        [] => Ok(Protocol::Unparseable("first line")),
        [method, target, ref rest @ ..]
            if is_method(method)
                && is_target(target)
                && (method[0].is_ascii_uppercase() || rest.iter().any(is_version)) =>
        {
            Ok(Protocol::Unparseable("first line"))
        }
        _ => Ok(Protocol::Other),
    }
}

fn client_hello(mut bytes: &[u8]) -> Result<Protocol, NeedMore> {
    let mut acceptor = Acceptor::default();
    let length = bytes.len();
    while acceptor.read_tls(&mut bytes).is_ok_and(|count| count > 0) {
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                return Ok(Protocol::Tls(ClientHello {
                    server_name: hello.server_name().map(str::to_owned),
                    protocols: hello.alpn().into_iter().flatten().map(Vec::from).collect(),
                }));
            }
            Ok(None) => {}
            Err(_) => return Ok(Protocol::Unparseable("TLS ClientHello")),
        }
    }
    if bytes.is_empty() && length < MAX_SNIFF_BYTES {
        Err(NeedMore::ClientHello)
    } else {
        Ok(Protocol::Unparseable("TLS ClientHello"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use thawbox_guest_protocol::network::{Reply, Request};
    use thawbox_protocol::message::asynchronous::{receive, send};
    use thawbox_test_support::Wire;
    use tokio::io::AsyncWrite;
    use tokio::net::TcpListener;
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::transport::{Framing, Tunnel};
    use crate::{EgressProxy, Limits, Policy, Rule, Settings};

    /// Sends line breaks for ever, with gaps that are too short for the wait to run out between two.
    async fn trickle(mut stream: impl AsyncWrite + Unpin) {
        loop {
            sleep(REQUEST_LINE_WAIT / 25).await;
            stream.write_all(b"\n").await.unwrap();
        }
    }

    #[tokio::test]
    async fn text_is_forwarded_in_time_while_the_guest_or_the_server_keeps_sending() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut policy = Policy::default();
        policy.allow(Rule::allowing(&address.to_string()).unwrap(), false);
        let limits = Limits { bandwidth: None, total: None, connections: 1 };
        let sink = Arc::new(|_: &crate::Event| {});
        let settings = Settings { policy, secrets: Vec::new(), limits, proxy: None, roots: Vec::new(), sink };
        let proxy = EgressProxy::new(settings).unwrap();
        let mut held_by = Vec::new();
        for sender in ["guest", "server"] {
            let wire = Wire::default();
            let mut channel = wire.child.open(0).unwrap();
            let exchange = async {
                let request = Request::ConnectFramed(address.ip().to_string(), address.port());
                send(&mut channel, &request).await.unwrap();
                assert_eq!(receive::<Reply>(&mut channel).await.unwrap(), Reply::Granted);
                let mut guest = Tunnel::new(channel, Framing::Framed);
                let (mut from_guest, to_guest) = listener.accept().await.unwrap().0.into_split();
                guest.write_all(b"\n").await.unwrap();
                tokio::select! {
                    first = from_guest.read_u8() => assert_eq!(first.unwrap(), b'\n'),
                    () = trickle(&mut guest), if sender == "guest" => {}
                    () = trickle(to_guest), if sender == "server" => {}
                }
            };
            tokio::select! {
                biased;
                outcome = timeout(20 * REQUEST_LINE_WAIT, exchange) => held_by.extend(outcome.err().map(|_| sender)),
                () = proxy.serve(wire.parent.accept().await.unwrap().1) => panic!("the connection has ended"),
            }
        }
        assert!(held_by.is_empty(), "{held_by:?}");
    }

    #[test]
    fn http_is_recognised_however_it_begins() {
        for text in ["GET / HTTP/1.1\r\n", "\r\n\nget\t/\thttp/1.0", "X /\u{1} HTTP/"] {
            assert_eq!(classify(text.as_bytes()), Ok(Protocol::Http), "{text:?}");
        }
        for text in [
            "SSH-2.0-client\r\nGET / HTTP/1.1",
            "GET key\r\n",
            "{\"it\": \"spoke HTTP/1.1\"}\n",
            "\x16\0\0\0ab\n",
        ] {
            assert_eq!(classify(text.as_bytes()), Ok(Protocol::Other), "{text:?}");
        }
        for text in ["GET /\r\n", "get /a b HTTP/1.1\r\n", "\x16\0\x01\0\x09\x01", "\x15\x03\x01\0\x02"] {
            assert!(matches!(classify(text.as_bytes()), Ok(Protocol::Unparseable(_))), "{text:?}");
        }
        assert_eq!(
            [b"GET /", b"\0\0\0\0\x08"].map(|bytes| classify(bytes)),
            [Err(NeedMore::Text), Err(NeedMore::Binary)]
        );
        assert_eq!(classify(b"\x16\x03\x01\x02\x00\x01"), Err(NeedMore::ClientHello));
        for padding in ["\r\n".repeat(MAX_SNIFF_BYTES), format!("GET /{}", "a".repeat(MAX_SNIFF_BYTES))] {
            assert_eq!(classify(padding.as_bytes()), Ok(Protocol::Unparseable("first line")));
        }
    }
}
