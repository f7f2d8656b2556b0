//! Relays HTTP/2 frame by frame, so that each request can be checked, given its secrets and recorded.
//!
//! Only the guest's header blocks are written anew. Flow control, resets and pings stay between the guest and the
//! server, so no body waits here.

pub mod frames;
mod head;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use frames::{DATA, Frame, FrameReader, HEADERS, MAX_CONCURRENT_STREAMS, RST_STREAM, malformed};
use head::Head;
use hyper::Method;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::allowed::AllowedConnection;
use crate::error::Failure;
use crate::event::PendingEvent;
use crate::filter::{Filter, Filtered};
use crate::http::MAX_HEAD_BYTES;
use crate::{lock, transport};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// A client may open more than it is allowed before it has had the server's settings.
const MAX_STREAMS: usize = 2 * MAX_CONCURRENT_STREAMS as usize;

/// The requests that are under way, by their streams' ids.
pub type Streams = Mutex<HashMap<u32, Stream>>;

pub struct Stream {
    record: Arc<PendingEvent>,
    /// How much of its `content-length` has yet to be sent.
    unsent: Option<u64>,
    /// Whether the request or the response has ended. The stream ends with the other one.
    is_half_closed: bool,
}

/// What the guest sends.
pub struct Requests<'a> {
    allowed: &'a AllowedConnection<'a>,
    streams: &'a Streams,
    reader: FrameReader,
    /// What has yet to come of the preface.
    preface: &'static [u8],
    last_stream: u32,
}

/// What the server sends.
struct Responses<'a> {
    streams: &'a Streams,
    reader: FrameReader,
}

/// A request that is refused ends the whole connection.
pub async fn relay_frames(
    allowed: &AllowedConnection<'_>,
    guest: impl AsyncRead + AsyncWrite + Unpin,
    server: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<(), Failure> {
    let streams = &Streams::default();
    let guest = Filtered::new(guest, Requests::new(allowed, streams));
    let server = Filtered::new(server, Responses { streams, reader: FrameReader::default() });
    transport::relay(guest, server).await.map_err(|error| error.downcast().unwrap_or_else(Failure::Io))
}

impl Filter for Requests<'_> {
    fn push(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Failure> {
        let (start, rest) = input.split_at(self.preface.len().min(input.len()));
        *input = rest;
        self.preface = self.preface.strip_prefix(start).ok_or_else(|| malformed("it is not HTTP/2"))?;
        output.extend(start);
        // A few bytes can stand for a whole block of headers.
        while output.len() < MAX_HEAD_BYTES
            && let Some(mut frame) = self.reader.next(input)?
        {
            match frame.kind {
                HEADERS if frame.stream > self.last_stream => self.begin(&mut frame)?,
                HEADERS => self.check_trailers(&mut frame)?,
                _ => {}
            }
            self.count(&frame)?;
            note_end(self.streams, &frame);
            frame.write(output);
        }
        Ok(())
    }
}

impl<'a> Requests<'a> {
    pub fn new(allowed: &'a AllowedConnection<'a>, streams: &'a Streams) -> Self {
        Self { allowed, streams, reader: FrameReader::of_client(), preface: PREFACE, last_stream: 0 }
    }

    fn begin(&mut self, frame: &mut Frame) -> Result<(), Failure> {
        let mut head = Head::parse(self.reader.decode(frame)?)?;
        let method = head.method()?;
        let record = self.allowed.begin_request(method.as_str(), &head.path());
        let unsent = self.check(&method, &head).inspect_err(|failure| record.fail(failure))?;
        self.allowed.add_secrets(&method, &mut head.headers).inspect_err(|failure| record.fail(failure))?;
        frame.set_fields(head.fields(), self.last_stream == 0);
        self.last_stream = frame.stream;
        lock(self.streams).insert(frame.stream, Stream { record, unsent, is_half_closed: false });
        Ok(())
    }

    /// Returns the length of the request's body, if it states one.
    fn check(&self, method: &Method, head: &Head) -> Result<Option<u64>, Failure> {
        if lock(self.streams).len() >= MAX_STREAMS {
            return Err(Failure::Limit("requests on one connection"));
        }
        self.allowed.check_hosts(head.get(":authority"), &head.headers)?;
        // With a protocol it is an upgrade, such as to a WebSocket.
        if method == Method::CONNECT && head.get(":protocol").is_none() {
            return Err(Failure::Unparseable("tunnel"));
        }
        head.check_target()?;
        head.content_length()
    }

    fn check_trailers(&mut self, frame: &mut Frame) -> Result<(), Failure> {
        let trailers = Head::parse(self.reader.decode(frame)?)?;
        if !frame.ends_stream() || !trailers.pseudo.is_empty() {
            return Err(malformed("a stream has a second head"));
        }
        self.allowed.check_hosts(None, &trailers.headers)?;
        frame.set_fields(trailers.fields(), false);
        Ok(())
    }

    /// Counts a request's body, and holds it to its stated length.
    fn count(&self, frame: &Frame) -> Result<(), Failure> {
        let mut streams = lock(self.streams);
        let Some(Stream { record, unsent, .. }) = streams.get_mut(&frame.stream) else { return Ok(()) };
        let length = if frame.kind == DATA { frame.content()?.len() as u64 } else { 0 };
        record.update(|event| event.sent += length);
        if let Some(unsent) = unsent {
            let left = unsent.checked_sub(length).filter(|left| *left == 0 || !frame.ends_stream());
            *unsent = left.ok_or_else(|| malformed("its body does not have its content-length"))?;
        }
        Ok(())
    }
}

impl Filter for Responses<'_> {
    fn push(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Failure> {
        self.follow(input, output).map_err(|failure| match failure {
            Failure::Malformed(problem) => {
                io::Error::other(format!("the server's HTTP/2 is not valid: {problem}")).into()
            }
            failure => failure,
        })
    }
}

impl Responses<'_> {
    fn follow(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Failure> {
        while let Some(frame) = self.reader.next(input)? {
            let fields = if frame.is_header_block() { self.reader.decode(&frame)? } else { Vec::new() };
            let status = fields.iter().find(|(name, _)| name == b":status");
            let status = status.and_then(|(_, value)| str::from_utf8(value).ok()?.parse().ok());
            let length = if frame.kind == DATA { frame.content()?.len() as u64 } else { 0 };
            if let Some(stream) = lock(self.streams).get(&frame.stream) {
                stream.record.update(|event| {
                    event.status = status.or(event.status);
                    event.received += length;
                });
            }
            note_end(self.streams, &frame);
            frame.write(output);
        }
        Ok(())
    }
}

fn note_end(streams: &Streams, frame: &Frame) {
    let mut streams = lock(streams);
    let Some(stream) = streams.get_mut(&frame.stream) else { return };
    if frame.kind == RST_STREAM || frame.ends_stream() && std::mem::replace(&mut stream.is_half_closed, true)
    {
        streams.remove(&frame.stream);
    }
}
