//! One direction of an HTTP/2 connection, as frames and header blocks (RFC 9113).

use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

use crate::error::Failure;
use crate::http::{MAX_HEAD_BYTES, MAX_HEADERS};

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 0x1;
const ACK: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
pub const PADDED: u8 = 0x8;
pub const PRIORITY: u8 = 0x20;

const HEADER_BYTES: usize = 9;
/// The longest payload that every peer takes.
const LEAST_FRAME_LIMIT: usize = 16 << 10;
const MAX_TABLE_BYTES: u32 = 64 << 10;
const MAX_FRAME_BYTES: u32 = 64 << 10;
pub const MAX_CONCURRENT_STREAMS: u32 = 256;
/// The most that either peer is told that it may use, by the setting's id. That bounds what is held here.
const SETTING_LIMITS: [(u16, u32); 4] =
    [(1, MAX_TABLE_BYTES), (ENABLE_PUSH, 0), (STREAMS, MAX_CONCURRENT_STREAMS), (5, MAX_FRAME_BYTES)];
/// A promise can quote the headers of a request, and so its secrets.
const ENABLE_PUSH: u16 = 2;
const STREAMS: u16 = 3;

/// A name and a value.
pub type Field = (Vec<u8>, Vec<u8>);

pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    /// That of a header block has no padding, and includes its continuations.
    pub payload: Vec<u8>,
}

/// Cuts a stream into frames.
pub struct FrameReader {
    /// The start of a frame.
    pending: Vec<u8>,
    /// A header block whose end has yet to come.
    block: Option<Frame>,
    /// The setting that is added to the first ones unless they have it, since its default is above the limit.
    missing_setting: Option<u16>,
    decoder: Decoder<'static>,
}

pub fn malformed(problem: &str) -> Failure {
    Failure::Malformed(problem.into())
}

impl Default for FrameReader {
    fn default() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE_BYTES as usize);
        Self { pending: Vec::new(), block: None, missing_setting: Some(STREAMS), decoder }
    }
}

impl FrameReader {
    /// For what a client sends. The default is for a server.
    pub fn of_client() -> Self {
        Self { missing_setting: Some(ENABLE_PUSH), ..Self::default() }
    }

    /// The next frame, or `None` once all of `input` has been taken. Settings come back lowered to the limits.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Failure> {
        while let Some(mut frame) = self.next_single(input)? {
            match (self.block.take(), frame.kind) {
                (Some(mut block), CONTINUATION) if block.stream == frame.stream => {
                    block.payload.append(&mut frame.payload);
                    frame = Frame { flags: block.flags | frame.flags & END_HEADERS, ..block };
                }
                (Some(_), _) | (None, CONTINUATION) => {
                    return Err(malformed("a header block is interrupted"));
                }
                (None, PUSH_PROMISE) => return Err(malformed("push is turned off")),
                (None, HEADERS) => {
                    frame.payload = frame.content()?.into();
                    frame.flags &= !PADDED;
                }
                (None, SETTINGS) if frame.flags & ACK == 0 => self.limit_settings(&mut frame.payload),
                (None, _) => {}
            }
            if frame.payload.len() > MAX_HEAD_BYTES {
                return Err(malformed("a header block is too long"));
            }
            if !frame.is_header_block() || frame.flags & END_HEADERS != 0 {
                return Ok(Some(frame));
            }
            self.block = Some(frame);
        }
        Ok(None)
    }

    /// The fields of a header block. Each block must be decoded, since later ones can refer to it.
    pub fn decode(&mut self, block: &Frame) -> Result<Vec<Field>, Failure> {
        let encoded =
            block.payload.get(block.fields_offset()..).ok_or_else(|| malformed("a frame is too short"))?;
        let mut fields = Vec::new();
        let mut bytes = 0_usize;
        let decoded = self.decoder.decode_with_cb(encoded, |name, value| {
            bytes = bytes.saturating_add(name.len() + value.len());
            if bytes <= MAX_HEAD_BYTES && fields.len() <= MAX_HEADERS {
                fields.push((name.into_owned(), value.into_owned()));
            }
        });
        decoded.map_err(|_| malformed("a header block cannot be decoded"))?;
        if bytes > MAX_HEAD_BYTES || fields.len() > MAX_HEADERS {
            return Err(malformed("there are too many headers, or they are too long"));
        }
        Ok(fields)
    }

    fn next_single(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Failure> {
        self.fill(input, HEADER_BYTES);
        let [high, middle, low, kind, flags, a, b, c, d, ..] = self.pending[..] else { return Ok(None) };
        let length = u32::from_be_bytes([0, high, middle, low]);
        if length > MAX_FRAME_BYTES {
            return Err(malformed("a frame is too long"));
        }
        if !self.fill(input, HEADER_BYTES + length as usize) {
            return Ok(None);
        }
        let payload = self.pending.split_off(HEADER_BYTES);
        self.pending.clear();
        Ok(Some(Frame { kind, flags, stream: u32::from_be_bytes([a & 0x7f, b, c, d]), payload }))
    }

    /// Says whether `length` bytes are pending now.
    fn fill(&mut self, input: &mut &[u8], length: usize) -> bool {
        let (taken, rest) = input.split_at(length.saturating_sub(self.pending.len()).min(input.len()));
        self.pending.extend(taken);
        *input = rest;
        self.pending.len() >= length
    }

    fn limit_settings(&mut self, payload: &mut Vec<u8>) {
        // Go's servers refuse a setting that is repeated.
        if let Some(id) = self.missing_setting.take().map(u16::to_be_bytes)
            && !payload.chunks(6).any(|setting| setting.starts_with(&id))
        {
            payload.splice(..0, id.into_iter().chain(u32::MAX.to_be_bytes()));
        }
        for [high, low, value @ ..] in payload.as_chunks_mut::<6>().0 {
            if let Some((_, limit)) = SETTING_LIMITS.iter().find(|(id, _)| id.to_be_bytes() == [*high, *low])
            {
                *value = u32::from_be_bytes(*value).min(*limit).to_be_bytes();
            }
        }
    }
}

impl Frame {
    pub fn is_header_block(&self) -> bool {
        self.kind == HEADERS
    }

    pub fn ends_stream(&self) -> bool {
        matches!(self.kind, DATA | HEADERS) && self.flags & END_STREAM != 0
    }

    /// The payload of a kind that can have padding, without that.
    pub fn content(&self) -> Result<&[u8], Failure> {
        if self.flags & PADDED == 0 {
            return Ok(&self.payload);
        }
        let content = self
            .payload
            .split_first()
            .and_then(|(padding, rest)| rest.get(..rest.len().checked_sub((*padding).into())?));
        content.ok_or_else(|| malformed("a frame's padding is too long"))
    }

    /// Replaces the fields of a header block. They are sent as literals that are never indexed, so the server's table
    /// stays empty, and no secret changes how a guest's header is compressed.
    pub fn set_fields<'a>(&mut self, fields: impl Iterator<Item = (&'a [u8], &'a [u8])>, is_first: bool) {
        const EMPTY_TABLE: u8 = 0x20;
        const NEVER_INDEXED: u8 = 0x10;
        self.payload.truncate(self.fields_offset());
        // A server that lowers its table's size expects to be told of one that fits.
        self.payload.extend(is_first.then_some(EMPTY_TABLE));
        for (name, value) in fields {
            self.payload.push(NEVER_INDEXED);
            for text in [name, value] {
                self.payload.extend(encode_integer(text.len(), 7));
                self.payload.extend(text);
            }
        }
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        let mut write = |kind: u8, flags: u8, payload: &[u8]| {
            output.extend(&(payload.len() as u32).to_be_bytes()[1..]);
            output.extend([kind, flags]);
            output.extend(self.stream.to_be_bytes());
            output.extend(payload);
        };
        if !self.is_header_block() || self.payload.len() <= LEAST_FRAME_LIMIT {
            return write(self.kind, self.flags, &self.payload);
        }
        let (first, rest) = self.payload.split_at(LEAST_FRAME_LIMIT);
        write(self.kind, self.flags & !END_HEADERS, first);
        let mut pieces = rest.chunks(LEAST_FRAME_LIMIT).peekable();
        while let Some(piece) = pieces.next() {
            write(CONTINUATION, if pieces.peek().is_none() { END_HEADERS } else { 0 }, piece);
        }
    }

    /// A priority may come before a block's fields.
    fn fields_offset(&self) -> usize {
        if self.flags & PRIORITY == 0 { 0 } else { 5 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(mut reader: FrameReader, kind: u8, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        Frame { kind, flags: 0, stream: 0, payload: payload.into() }.write(&mut bytes);
        reader.next(&mut &bytes[..]).map(|frame| frame.unwrap().payload)
    }

    #[test]
    fn push_is_turned_off_and_streams_are_limited_with_no_setting_repeated() {
        for sent in [&[][..], &[0, 2, 0, 0, 0, 1]] {
            assert_eq!(pass(FrameReader::of_client(), SETTINGS, sent).unwrap(), [0, 2, 0, 0, 0, 0]);
        }
        for sent in [&[][..], &[0, 3, 0, 0, 4, 0]] {
            assert_eq!(pass(FrameReader::default(), SETTINGS, sent).unwrap(), [0, 3, 0, 0, 1, 0]);
        }
        assert!(pass(FrameReader::default(), PUSH_PROMISE, &[0, 0, 0, 2]).is_err());
    }
}
