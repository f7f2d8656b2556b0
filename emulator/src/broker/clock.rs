//! Keeps the emulated host's clock at the real machine's.

use std::convert::Infallible;
use std::io;
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_guest_protocol::agent::{GuestInit, Op, Reply, Request, VERSION};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_relay::ClientQueue;
use tokio::net::UnixStream;
use tokio::time::sleep;

/// The real clock can be set, or the machine suspended.
const INTERVAL: Duration = Duration::from_secs(60);

/// Waits for the init, and then gives it the time, with the real machine's name and some entropy.
pub(super) async fn set(client_queue: &ClientQueue) -> io::Result<()> {
    // The time is read only once the init is known to be listening.
    ping(client_queue, None).await?;
    let mut entropy = [0; 32];
    getrandom(&mut entropy, GetRandomFlags::empty())?;
    let hostname = hostname();
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    ping(
        client_queue,
        Some(GuestInit {
            id: time.as_nanos() as u64,
            time,
            entropy,
            hostname,
            sudo: true,
            ..GuestInit::default()
        }),
    )
    .await
}

pub(super) async fn set_periodically(client_queue: &ClientQueue) -> Infallible {
    loop {
        sleep(INTERVAL).await;
        if let Err(error) = set(client_queue).await {
            tracing::warn!(%error, "cannot set the emulated host's clock");
        }
    }
}

/// The real machine's name, as far as the init accepts it.
fn hostname() -> String {
    let mut name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.retain(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    if name.is_empty() { "localhost".into() } else { name }
}

async fn ping(client_queue: &ClientQueue, init: Option<GuestInit>) -> io::Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    send(&mut ours, &Request { version: VERSION, init, op: Op::Ping }).await?;
    client_queue.push(theirs.into_std()?, Box::new(()));
    match receive(&mut ours).await? {
        Reply::Failed(failure) => Err(io::Error::other(failure.message)),
        _ => Ok(()),
    }
}
