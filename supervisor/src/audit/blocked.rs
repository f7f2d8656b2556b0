//! The destinations that the network rules have lately blocked, so that a command's user can be told.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use thawbox_protocol::lock;
use thawbox_protocol::text::printable;

const MAX_DESTINATIONS: usize = 16;

#[derive(Default)]
pub struct BlockedDestinations(Mutex<VecDeque<(String, Instant)>>);

impl BlockedDestinations {
    /// A look-up has no `port`.
    pub fn add(&self, host: &str, port: Option<u16>) {
        let destination = printable(&match port {
            Some(port) if host.contains(':') => format!("[{host}]:{port}"),
            Some(port) => format!("{host}:{port}"),
            None => host.into(),
        });
        let mut known = lock(&self.0);
        known.retain(|(other, _)| *other != destination);
        if known.len() == MAX_DESTINATIONS {
            known.pop_front();
        }
        known.push_back((destination, Instant::now()));
    }

    /// Oldest first, each with how long ago it was last blocked.
    pub fn list(&self) -> Vec<(String, Duration)> {
        lock(&self.0).iter().map(|(destination, time)| (destination.clone(), time.elapsed())).collect()
    }
}
