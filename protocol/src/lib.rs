//! Framing for every stream, and the messages between the supervisor and the monitor.
//!
//! A [`mux`] carries many channels over one byte stream. A channel carries [`message`]s.

pub mod message;
pub mod monitor;
pub mod mux;
pub mod text;
pub mod virtiofs;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if a thread has panicked with it, so that one panic does not become many.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
