//! The mux's wire format: `channel: u32`, `kind: u32` and `value: u32`, little-endian, then any data.

use std::io;

pub(super) const HEADER: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// A new channel, to this port.
    Open(u32),
    /// This many bytes follow.
    Data(u32),
    /// The receiver has consumed this many more bytes.
    Credit(u32),
    /// The sender will write no more, but still reads.
    Finish,
    /// The sender will neither write nor read.
    Close,
    /// The sender will read no more, but still writes.
    StopReading,
    /// The receiver has room for a wide window.
    Widen,
}

impl Frame {
    pub(super) fn encode(self, channel: u32, output: &mut Vec<u8>) {
        let (kind, value) = match self {
            Self::Open(port) => (1, port),
            Self::Data(length) => (2, length),
            Self::Credit(bytes) => (3, bytes),
            Self::Finish => (4, 0),
            Self::Close => (5, 0),
            Self::StopReading => (6, 0),
            Self::Widen => (7, 0),
        };
        output.extend_from_slice([channel, kind, value].map(u32::to_le_bytes).as_flattened());
    }

    pub(super) fn decode(header: &[u8; HEADER]) -> io::Result<(u32, Self)> {
        let (words, _) = header.as_chunks();
        let [channel, kind, value] = [0, 1, 2].map(|index| u32::from_le_bytes(words[index]));
        let frame = match kind {
            1 => Self::Open(value),
            2 => Self::Data(value),
            3 => Self::Credit(value),
            4 => Self::Finish,
            5 => Self::Close,
            6 => Self::StopReading,
            7 => Self::Widen,
            _ => return Err(violation("sent an unknown kind of frame")),
        };
        Ok((channel, frame))
    }
}

pub(super) fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer {what}"))
}
