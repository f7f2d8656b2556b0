//! The agent's threads.

use std::{io, panic, thread};

use crate::failure::Context;

/// Small, so that many stacks share one page table.
const STACK_BYTES: usize = 128 << 10;
/// Enough for a walk that recurses into each level of a tree.
const DEEP_STACK_BYTES: usize = 2 << 20;

/// Starts a thread that nobody joins.
pub fn start(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop).cannot("start a thread")
}

/// Does `work` on a new thread with a deep stack, and waits for it.
pub(crate) fn run_and_join<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(DEEP_STACK_BYTES).spawn_scoped(scope, work);
        thread.cannot("start a thread")?.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}
