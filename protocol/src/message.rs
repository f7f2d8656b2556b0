//! Messages on a byte stream: a little-endian `u32` length, then a postcard body.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest body. It leaves room for the longest command line that Linux accepts by default.
pub const MAX_BODY: usize = 4 << 20;
/// The most bulk data that a sender should put in one message.
pub const CHUNK: usize = 64 << 10;

const PREFIX: usize = size_of::<u32>();

/// Encodes `message` with its length prefix.
pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_io(message, vec![0; PREFIX]).map_err(io::Error::other)?;
    let length = checked_length(bytes.len() - PREFIX)?;
    bytes[..PREFIX].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(bytes)
}

/// Decodes a body that has lost its length prefix. Bytes after the last known field are ignored.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, format!("malformed message: {error}")))
}

/// Writes one message.
pub fn send<T: Serialize>(writer: &mut impl Write, message: &T) -> io::Result<()> {
    writer.write_all(&encode(message)?)
}

/// Reads one message, and nothing after it. The end of the stream is [`io::ErrorKind::UnexpectedEof`].
pub fn receive<T: DeserializeOwned>(reader: &mut impl Read) -> io::Result<T> {
    decode(&receive_body(reader)?)
}

/// Reads one message without decoding it, so that its version can be checked first.
pub fn receive_body(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    receive_into(reader, &mut body).map(|()| body)
}

/// As [`receive_body`], into a buffer that is used again.
pub fn receive_into(reader: &mut impl Read, body: &mut Vec<u8>) -> io::Result<()> {
    let mut prefix = [0; PREFIX];
    reader.read_exact(&mut prefix)?;
    body.resize(checked_length(u32::from_le_bytes(prefix) as usize)?, 0);
    reader.read_exact(body)
}

/// Whether `bytes` start with a whole message.
pub fn is_whole(bytes: &[u8]) -> bool {
    bytes.split_first_chunk().is_some_and(|(prefix, rest)| u32::from_le_bytes(*prefix) as usize <= rest.len())
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_BODY {
        let text = format!("a message of {length} bytes exceeds the limit of {MAX_BODY}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, text));
    }
    Ok(length)
}

/// The same functions for tokio. None of them is cancel-safe.
#[cfg(feature = "tokio")]
pub mod asynchronous {
    use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

    use super::{DeserializeOwned, Serialize, checked_length, decode, encode, io};

    /// See [`super::send`].
    pub async fn send<T: Serialize>(writer: &mut (impl AsyncWrite + Unpin), message: &T) -> io::Result<()> {
        writer.write_all(&encode(message)?).await
    }

    /// See [`super::receive`].
    pub async fn receive<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
        decode(&receive_body(reader).await?)
    }

    /// See [`super::receive_body`].
    pub async fn receive_body(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
        let mut body = vec![0; checked_length(reader.read_u32_le().await? as usize)?];
        reader.read_exact(&mut body).await.map(|_| body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_read_one_at_a_time() {
        let mut wire = Vec::new();
        send(&mut wire, &"one").unwrap();
        send(&mut wire, &2_u32).unwrap();
        let mut reader = wire.as_slice();
        assert_eq!(receive::<String>(&mut reader).unwrap(), "one");
        assert_eq!(receive::<u32>(&mut reader).unwrap(), 2);
        assert_eq!(receive::<u32>(&mut reader).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn an_oversized_length_is_refused_before_anything_is_allocated() {
        let error = receive::<u32>(&mut [0xff; 4].as_slice()).unwrap_err();
        assert!(error.to_string().contains("exceeds the limit"), "{error}");
    }
}
