//! Percent-encodes what curl sends raw in the target of an HTTP/1 request, and hyper would refuse. Browsers encode the same.
//!
//! It follows each request's framing only to leave bodies alone. What is valid is still for hyper to decide, so at
//! anything unusual it changes nothing more.

use httparse::Status;

use crate::error::Failure;
use crate::filter::Filter;
use crate::http::{MAX_HEAD_BYTES, MAX_HEADERS};

#[derive(Default)]
pub struct TargetEscaper {
    state: State,
    /// The head, or the line of a chunked body, as far as it has come.
    text: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    RequestLine,
    Headers,
    /// So many more bytes are content.
    Content {
        length: u64,
        is_chunk: bool,
    },
    ChunkSize,
    Trailers,
    /// The rest of the connection.
    Opaque,
}

impl Filter for TargetEscaper {
    fn push(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Failure> {
        while !input.is_empty() {
            let length = match self.state {
                State::Opaque => input.len(),
                State::Content { length, .. } => length.min(input.len() as u64) as usize,
                _ => input.iter().position(|byte| *byte == b'\n').map_or(input.len(), |end| end + 1),
            };
            let (piece, rest) = input.split_at(length);
            self.take(piece, output);
            *input = rest;
        }
        Ok(())
    }
}

impl TargetEscaper {
    /// `piece` does not reach past the end of a line, or of the content.
    fn take(&mut self, piece: &[u8], output: &mut Vec<u8>) {
        let start = output.len();
        match self.state {
            State::RequestLine => self.escape(piece, output),
            _ => output.extend(piece),
        }
        self.state = match self.state {
            State::Opaque => State::Opaque,
            State::Content { length, is_chunk } => content(length - piece.len() as u64, is_chunk),
            _ if self.text.len() > MAX_HEAD_BYTES => State::Opaque,
            state => {
                self.text.extend(&output[start..]);
                if piece.ends_with(b"\n") { self.after_line().unwrap_or(State::Opaque) } else { state }
            }
        };
    }

    fn escape(&self, piece: &[u8], output: &mut Vec<u8>) {
        let mut is_in_query = self.text.contains(&b'?');
        for &byte in piece {
            is_in_query |= byte == b'?';
            match (byte, is_in_query) {
                (b'<' | b'>', _) | (b'"', true) | (b'`', false) => {
                    output.extend(format!("%{byte:02X}").bytes())
                }
                _ => output.push(byte),
            }
        }
    }

    fn after_line(&mut self) -> Option<State> {
        let is_blank = self.text.trim_ascii().is_empty();
        let next = match self.state {
            State::RequestLine | State::Trailers if is_blank => State::RequestLine,
            State::RequestLine => return Some(State::Headers),
            State::Headers if self.text.ends_with(b"\n\r\n") || self.text.ends_with(b"\n\n") => {
                body_of(&self.text)?
            }
            State::Headers => return Some(State::Headers),
            State::ChunkSize => match httparse::parse_chunk_size(&self.text).ok()? {
                Status::Complete((_, 0)) => State::Trailers,
                // A chunk ends with CRLF.
                Status::Complete((_, size)) => content(size.checked_add(2)?, true),
                Status::Partial => return None,
            },
            state => state,
        };
        self.text.clear();
        Some(next)
    }
}

fn content(length: u64, is_chunk: bool) -> State {
    match (length, is_chunk) {
        (0, true) => State::ChunkSize,
        (0, false) => State::RequestLine,
        _ => State::Content { length, is_chunk },
    }
}

/// `None` if the request is not valid, or another protocol may follow it.
fn body_of(head: &[u8]) -> Option<State> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok()?;
    let header = |name| request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    if request.method == Some("CONNECT") || header("upgrade").is_some() {
        return None;
    }
    match (header("transfer-encoding"), header("content-length")) {
        (Some(_), _) => Some(State::ChunkSize),
        (None, Some(length)) => Some(content(str::from_utf8(length.value).ok()?.parse().ok()?, false)),
        (None, None) => Some(State::RequestLine),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_targets_change_wherever_the_stream_is_cut() {
        let stream = |target: &str| {
            let body = "GET /?\"<> HTTP/1.1\r\n\r\n";
            let length = body.len();
            format!(
                "GET {target} HTTP/1.1\r\nA: \"<>\"\r\n\r\n\
                 POST {target} HTTP/1.1\r\ncontent-Length: {length}\r\n\r\n{body}\r\n\
                 POST {target} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n\
                 {length:x};a=\"b\"\r\n{body}\r\n0\r\nB: <\r\n\r\n\
                 GET {target} HTTP/1.1\nUpgrade: websocket\n\n{body}"
            )
        };
        let input = stream("/\"<`?q={\"a\":\"<`>\"}");
        for step in 1..=input.len() {
            let mut escaper = TargetEscaper::default();
            let mut output = Vec::new();
            for mut piece in input.as_bytes().chunks(step) {
                escaper.push(&mut piece, &mut output).unwrap();
            }
            assert_eq!(String::from_utf8(output).unwrap(), stream("/\"%3C%60?q={%22a%22:%22%3C`%3E%22}"));
        }
    }
}
