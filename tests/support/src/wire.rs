//! Both ends of a mux in one thread, and bytes to send over it.

use std::io::{self, Write};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Waker};

use thawbox_protocol::mux::{Mux, Side};

const PERIOD: usize = 251;
const MAX_PATTERN: usize = 1 << 20;

/// Two joined muxes. A write returns only when the other end has acted on it, so no test has to wait.
pub struct Wire {
    /// The supervisor's end.
    pub parent: Mux,
    /// The monitor's end.
    pub child: Mux,
    plugs: [Plug; 2],
}

#[derive(Clone, Default)]
struct Plug(Arc<Mutex<Option<Mux>>>);

impl Write for Plug {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let peer = self.0.lock().unwrap().clone().ok_or(io::ErrorKind::BrokenPipe)?;
        peer.feed(data).expect("a mux keeps to its own rules");
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Default for Wire {
    fn default() -> Self {
        let plugs = <[Plug; 2]>::default();
        let parent = Mux::blocking(Side::Parent, plugs[0].clone());
        let child = Mux::blocking(Side::Child, plugs[1].clone());
        for (plug, peer) in plugs.iter().zip([&child, &parent]) {
            *plug.0.lock().unwrap() = Some(peer.clone());
        }
        Self { parent, child, plugs }
    }
}

impl Drop for Wire {
    /// The muxes hold each other, and would never be freed.
    fn drop(&mut self) {
        for plug in &self.plugs {
            *plug.0.lock().unwrap() = None;
        }
    }
}

/// For polling a channel once.
pub fn now() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// Up to 1 MiB of an endless stream, in which a byte that is lost, repeated or moved shows.
pub fn pattern(offset: usize, length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> =
        LazyLock::new(|| Vec::from_iter(0..PERIOD as u8).repeat(MAX_PATTERN / PERIOD + 2));
    &BYTES[offset % PERIOD..][..length]
}
