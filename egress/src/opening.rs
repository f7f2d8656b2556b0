//! Finds out from a connection's first bytes what it speaks.
//!
//! A server that speaks first is heard meanwhile, and bytes that cannot be TLS or HTTP are passed on at once.

use std::time::Duration;

use thawbox_protocol::link::Channel;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::server::Acceptor;

use crate::error::Failure;
use crate::meter::Metered;

/// How long text that may become a request line is held back.
const GRACE: Duration = Duration::from_millis(250);
/// The longest first line, or TLS greeting.
pub const MAX_OPENING: usize = 64 << 10;
const STEP: usize = 4096;

#[derive(Debug, PartialEq)]
pub enum Speech {
    /// With the server name, if it has one.
    Tls(Option<String>),
    Http,
    Other,
    /// TLS or HTTP that cannot be read, or some of which has been passed on before it was recognised.
    Obscure(&'static str),
}

/// What the bytes so far leave open.
#[derive(Debug, PartialEq)]
pub enum Doubt {
    /// Nothing may be passed on.
    Greeting,
    /// It may be passed on if no more follows.
    Text,
    /// It may be passed on, though its first line has not ended.
    Binary,
}

/// Returns what is spoken, and the bytes that have been read and not passed on.
pub async fn listen(guest: &mut Channel, server: &mut Metered) -> Result<(Speech, Vec<u8>), Failure> {
    let (mut opening, mut passed, mut heard) = (Vec::new(), 0, vec![0; STEP]);
    let (mut doubt, mut server_is_open) = (Doubt::Greeting, true);
    loop {
        opening.reserve(STEP);
        let is_due = tokio::select! {
            read = guest.read_buf(&mut opening) => match (read?, classify(&opening)) {
                (_, Ok(Speech::Http | Speech::Tls(_))) if passed > 0 => return Ok((Speech::Obscure("slow beginning"), opening.split_off(passed))),
                (_, Ok(speech)) => return Ok((speech, opening.split_off(passed))),
                (0, Err(_)) => return Ok((Speech::Other, opening.split_off(passed))),
                (_, Err(left)) => {
                    doubt = left;
                    doubt == Doubt::Binary
                }
            },
            read = server.read(&mut heard), if server_is_open => {
                let length = read?;
                server_is_open = length > 0;
                if server_is_open { guest.write_all(&heard[..length]).await? } else { guest.shutdown().await? }
                false
            }
            () = tokio::time::sleep(GRACE), if doubt == Doubt::Text && passed < opening.len() => true,
        };
        if is_due {
            server.write_all(&opening[passed..]).await?;
            passed = opening.len();
        }
    }
}

pub fn classify(opening: &[u8]) -> Result<Speech, Doubt> {
    match opening {
        [0x16, 3, ..] => return greeting(opening),
        // Some servers take any small version, or a warning before the greeting.
        [0x16, ..16, _, _, _, 1, ..] | [0x15, ..16, _, 0, 2, ..] => {
            return Ok(Speech::Obscure("TLS greeting"));
        }
        [0x15 | 0x16, ..] if opening.len() < 6 => return Err(Doubt::Text),
        _ => {}
    }
    // Servers skip empty lines before a request.
    let text = opening.trim_ascii_start();
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let is_whole = line.len() < text.len() || opening.len() >= MAX_OPENING;
    let words: Vec<_> = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let is_method = |word: &[u8]| word.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte));
    let is_version = |word: &&[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
    let is_target = |word: &[u8]| word.starts_with(b"/") || word.windows(3).any(|part| part == b"://");
    match words[..] {
        [b"PRI", b"*", version] if is_version(&version) => Ok(Speech::Obscure("HTTP/2")),
        [method, _, version] if is_method(method) && is_version(&version) => Ok(Speech::Http),
        _ if !is_whole && line.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) => {
            Err(Doubt::Text)
        }
        _ if !is_whole => Err(Doubt::Binary),
        // Lenient servers take these for requests too.
        [] => Ok(Speech::Obscure("first line")),
        [method, target, ref rest @ ..]
            if is_method(method)
                && is_target(target)
                && (method[0].is_ascii_uppercase() || rest.iter().any(is_version)) =>
        {
            Ok(Speech::Obscure("first line"))
        }
        _ => Ok(Speech::Other),
    }
}

fn greeting(mut bytes: &[u8]) -> Result<Speech, Doubt> {
    let (mut acceptor, length) = (Acceptor::default(), bytes.len());
    while acceptor.read_tls(&mut bytes).is_ok_and(|count| count > 0) {
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                return Ok(Speech::Tls(accepted.client_hello().server_name().map(str::to_owned)));
            }
            Ok(None) => {}
            Err(_) => return Ok(Speech::Obscure("TLS greeting")),
        }
    }
    if bytes.is_empty() && length < MAX_OPENING {
        Err(Doubt::Greeting)
    } else {
        Ok(Speech::Obscure("TLS greeting"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http_is_recognised_however_it_begins() {
        for text in ["GET / HTTP/1.1\r\n", "\r\n\nget\t/\thttp/1.0", "X /\u{1} HTTP/"] {
            assert_eq!(classify(text.as_bytes()), Ok(Speech::Http), "{text:?}");
        }
        for text in [
            "SSH-2.0-client\r\nGET / HTTP/1.1",
            "GET key\r\n",
            "{\"it\": \"spoke HTTP/1.1\"}\n",
            "\x16\0\0\0ab\n",
        ] {
            assert_eq!(classify(text.as_bytes()), Ok(Speech::Other), "{text:?}");
        }
        for text in ["GET /\r\n", "get /a b HTTP/1.1\r\n", "\x16\0\x01\0\x09\x01", "\x15\x03\x01\0\x02"] {
            assert!(matches!(classify(text.as_bytes()), Ok(Speech::Obscure(_))), "{text:?}");
        }
        assert_eq!(
            [b"GET /", b"\0\0\0\0\x08"].map(|bytes| classify(bytes)),
            [Err(Doubt::Text), Err(Doubt::Binary)]
        );
        assert_eq!(classify(b"\x16\x03\x01\x02\x00\x01"), Err(Doubt::Greeting));
        for padding in ["\r\n".repeat(MAX_OPENING), format!("GET /{}", "a".repeat(MAX_OPENING))] {
            assert_eq!(classify(padding.as_bytes()), Ok(Speech::Obscure("first line")));
        }
    }
}
