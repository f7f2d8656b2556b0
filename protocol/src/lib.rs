//! Wire types and framing between the supervisor, the monitor and the guest agent.
//!
//! A [`link`] carries many channels over one byte stream. A channel carries [`message`]s.

pub mod agent;
pub mod files;
#[cfg(test)]
mod fixtures;
pub mod jail;
pub mod link;
pub mod message;
pub mod monitor;
pub mod network;
pub mod objects;
pub mod shares;
pub mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if a thread has panicked with it, so that one panic does not become many.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
