//! Copies bytes both ways between two streams.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::{RESET_TIMEOUT, stalled};

const BUFFER: usize = 64 << 10;

enum Failed {
    Read(io::Error),
    Write(io::Error),
}

/// Passes on each stream's end as a shutdown of the other. After an error, the caller must reset both.
///
/// A peer that has stopped reading may have said why, so what it has sent is still passed on.
pub async fn relay(
    left: impl AsyncRead + AsyncWrite + Unpin,
    right: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    let (from_left, to_left) = split(left);
    let (from_right, to_right) = split(right);
    let copied = AtomicU64::new(0);
    let mut rightward = pin!(copy(from_left, to_right, &copied));
    let mut leftward = pin!(copy(from_right, to_left, &copied));
    let (first, was_rightward) = tokio::select! {
        outcome = &mut rightward => (outcome, true),
        outcome = &mut leftward => (outcome, false),
    };
    let other = async { if was_rightward { leftward.await } else { rightward.await } };
    match first {
        Ok(()) => other.await.map_err(|(Failed::Read(error) | Failed::Write(error))| error),
        Err(Failed::Read(error)) => Err(error),
        Err(Failed::Write(error)) => {
            tokio::select! {
                _ = other => {}
                () = stalled(RESET_TIMEOUT, || copied.load(Ordering::Relaxed)) => {}
            }
            Err(error)
        }
    }
}

async fn copy(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    copied: &AtomicU64,
) -> Result<(), Failed> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while reader.read_buf(&mut buffer).await.map_err(Failed::Read)? > 0 {
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            match writer.write_buf(&mut rest).await.map_err(Failed::Write)? {
                0 => return Err(Failed::Write(io::ErrorKind::WriteZero.into())),
                written => copied.fetch_add(written as u64, Ordering::Relaxed),
            };
        }
        writer.flush().await.map_err(Failed::Write)?;
        buffer.clear();
    }
    writer.shutdown().await.map_err(Failed::Write)
}
