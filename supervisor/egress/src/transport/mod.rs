//! Relays a TCP stream between a guest and a socket of the host, and keeps TCP's semantics: only a complete stream
//! ends with a FIN, and any other end is a reset.

mod connection;
mod guest;
mod relay;
mod socket;
mod tunnel;

use std::time::Duration;

pub use connection::{Connection, Connections};
pub(crate) use guest::GuestStream;
pub use relay::relay;
pub use socket::Socket;
pub use tunnel::{Framing, Tunnel};

/// How long a reset waits behind bytes that their receiver does not take.
pub const RESET_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns once a whole `period` has passed in which `progress` has not changed.
async fn stalled(period: Duration, progress: impl Fn() -> u64) {
    loop {
        let before = progress();
        tokio::time::sleep(period).await;
        if progress() == before {
            return;
        }
    }
}
