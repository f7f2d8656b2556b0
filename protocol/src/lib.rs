//! Wire types and framing between the supervisor, the monitor and the guest agent.
//!
//! A [`mux`] carries many channels over one byte stream. A channel carries [`message`]s.

#[cfg(test)]
mod fixtures;
pub mod guest;
pub mod message;
pub mod monitor;
pub mod mux;
pub mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if a thread has panicked with it, so that one panic does not become many.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
