//! What the guest's connection capture asks of the supervisor.
//!
//! A connection begins with one [`Request`] and its [`Reply`]. As with [`crate::agent`], these types only grow.
//!
//! A vsock connection that is reset reads as one that has ended, so a TCP stream crosses it in frames: a
//! little-endian `u32` length, and that many bytes. An empty frame is TCP's FIN. A stream that stops without one
//! has been reset.

use serde::{Deserialize, Serialize};

/// The host's vsock port.
pub const PORT: u32 = 1027;
/// The most bytes that a request may take.
pub const MAX_REQUEST: u64 = 1024;
/// Where the guest keeps the certificates that it trusts.
pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// A folder for `PYTHONPATH`, which makes certifi use the bundle.
pub const PYTHON_FOLDER: &str = "/run/thawbox/python";
/// The length of a frame's header.
pub const FRAME_HEADER: usize = size_of::<u32>();

/// What the guest sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// May this name be given a made-up address?
    Lookup(String),
    /// As [`Self::ConnectFramed`], without frames. The agents in older snapshots send it.
    Connect(String, u16),
    /// If it is granted, the rest of the connection leads to this name or address, and port, in frames.
    ConnectFramed(String, u16),
}

/// What the host sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// It is allowed, and any connection has been made.
    Granted,
    /// It is not allowed, or has failed.
    Refused,
}

/// Takes the payload out of a stream of frames. It holds no payload, so a frame may have any length.
#[derive(Default)]
pub struct FrameDecoder {
    header: [u8; FRAME_HEADER],
    header_length: usize,
    /// How many bytes of the current frame are still to come.
    remaining: usize,
    has_ended: bool,
}

impl FrameDecoder {
    /// Takes the next `bytes` of the stream, cut anywhere. Moves their payload to the front, and returns its length.
    pub fn decode(&mut self, bytes: &mut [u8]) -> usize {
        let mut position = 0;
        let mut payload = 0;
        while position < bytes.len() && !self.has_ended {
            let length = self.remaining.min(bytes.len() - position);
            if length > 0 {
                bytes.copy_within(position..position + length, payload);
                position += length;
                payload += length;
                self.remaining -= length;
                continue;
            }
            self.header[self.header_length] = bytes[position];
            position += 1;
            self.header_length = (self.header_length + 1) % FRAME_HEADER;
            if self.header_length == 0 {
                self.remaining = u32::from_le_bytes(self.header) as usize;
                self.has_ended = self.remaining == 0;
            }
        }
        payload
    }

    /// Whether the empty frame has arrived. Whatever follows it is ignored.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_frames_is_decoded_wherever_it_is_cut() {
        let wire = *b"\x02\0\0\0ab\x03\0\0\0cde\0\0\0\0\x01\0\0\0x";
        for step in 1..=wire.len() {
            let mut decoder = FrameDecoder::default();
            let mut payload = Vec::new();
            let mut fed = 0;
            for piece in wire.to_vec().chunks_mut(step) {
                let length = decoder.decode(piece);
                payload.extend_from_slice(&piece[..length]);
                fed += piece.len();
                assert_eq!(decoder.has_ended(), fed >= 17);
            }
            assert_eq!(payload, b"abcde");
        }
    }
}
