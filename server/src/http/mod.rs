//! What all requests have in common.

pub mod body;
pub mod cors;
pub mod proxy;
pub mod replay;
pub mod target;
pub mod upload;

use std::sync::{Arc, Mutex};

use subtle::ConstantTimeEq;
use thawbox_protocol::lock;
use tokio::sync::oneshot;

/// How clients reach the server.
#[derive(Clone)]
pub struct PublicOrigin {
    pub domain: Arc<str>,
    pub scheme: &'static str,
}

/// Marks a request, and its response, as coming from a client that has shown that it acts for this tenant.
#[derive(Clone)]
pub struct Caller(pub String);

/// Marks the response to a request for a public port that has shown no token.
#[derive(Clone, Copy)]
pub struct PublicCaller;

/// Marks a response for whose end a shutdown does not wait.
#[derive(Clone, Copy)]
pub struct SkipDrain;

pub type FlushHook = Box<dyn FnOnce() + Send>;

/// Tells a response when its connection has handed all that it has had so far to the kernel, which delivers that
/// even if the server is killed.
#[derive(Clone, Default)]
pub struct FlushHooks {
    waiting: Arc<Mutex<Vec<FlushHook>>>,
    is_immediate: bool,
}

impl FlushHooks {
    /// Hooks that wait for no flush.
    pub fn immediate() -> Self {
        Self { is_immediate: true, ..Self::default() }
    }

    /// Waits until the connection's next flush has run `hook`. If the connection breaks first, it is never run.
    pub async fn run_after_flush(&self, hook: FlushHook) {
        if self.is_immediate {
            return hook();
        }
        let (has_run, ran) = oneshot::channel::<()>();
        lock(&self.waiting).push(Box::new(move || {
            hook();
            drop(has_run);
        }));
        // Nothing is ever sent.
        let _ = ran.await;
    }

    pub fn note_flush(&self) {
        let hooks = std::mem::take(&mut *lock(&self.waiting));
        for hook in hooks {
            hook();
        }
    }
}

/// Takes the same time wherever the two differ. It does not hide their lengths.
pub fn is_same_secret(left: &[u8], right: &[u8]) -> bool {
    left.ct_eq(right).into()
}
