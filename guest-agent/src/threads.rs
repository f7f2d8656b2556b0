//! Threads and locks that outlast a panic in one connection.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use crate::failure::Context;

/// Small, so that many stacks share one page table.
const STACK_BYTES: usize = 128 << 10;

/// Starts a thread that nobody joins.
pub fn start(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop).cannot("start a thread")
}

/// Locks `mutex`, even if a thread panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
