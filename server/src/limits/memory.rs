//! The memory that a request holds. It is reserved before it is allocated, and given back with the request.

use std::sync::{Arc, Mutex};

use axum::extract::FromRequestParts;
use axum::http::Extensions;
use axum::http::request::Parts;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::quota::Permit;
use crate::error::ApiError;
use thawbox_protocol::lock;

/// The most that the requests into one sandbox hold together.
pub const SANDBOX_MEMORY: usize = 256 << 20;
/// What a connection to a guest is counted as: its flow control window, and the buffers on the way.
pub const GUEST_CONNECTION: usize = 512 << 10;
/// How many copies of JSON are held at once: as it is read, parsed, decoded and passed on.
const JSON_COPIES: usize = 4;

/// The memory is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Reservation(Arc<Inner>);

struct Inner {
    permits: Mutex<(Permit, Option<OwnedSemaphorePermit>)>,
    /// Has a permit for each byte that the request's sandbox has left.
    sandbox: Option<Arc<Semaphore>>,
    refusals: Counter,
}

impl Reservation {
    pub(super) fn new(tenant: Permit, sandbox: Option<Arc<Semaphore>>, refusals: Counter) -> Self {
        Self(Arc::new(Inner { permits: Mutex::new((tenant, None)), sandbox, refusals }))
    }

    /// The reservation of a request that has been admitted.
    pub fn of(extensions: &Extensions) -> Result<Self, ApiError> {
        extensions.get().cloned().ok_or_else(ApiError::failed)
    }

    /// An empty one under the same limits, for something that does not live as long as the request, or longer.
    pub fn sibling(&self) -> Self {
        Self::new(lock(&self.0.permits).0.sibling(), self.0.sandbox.clone(), self.0.refusals.clone())
    }

    /// Reserves `bytes` more, or fails at once.
    pub fn grow(&self, bytes: usize) -> Result<(), ApiError> {
        let refuse = |whose| {
            self.0.refusals.inc();
            ApiError::full(format!("{whose} hold as much of the server's memory as they may"))
        };
        let count = u32::try_from(bytes).unwrap_or(u32::MAX);
        let more = self.0.sandbox.clone().map(|sandbox| sandbox.try_acquire_many_owned(count)).transpose();
        let more = more.map_err(|_| refuse("the requests into this sandbox"))?;
        let (tenant, sandbox) = &mut *lock(&self.0.permits);
        if !tenant.grow(bytes) {
            return Err(refuse("your requests"));
        }
        match (sandbox, more) {
            (Some(held), Some(more)) => held.merge(more),
            (held, more) => *held = more,
        }
        Ok(())
    }

    /// Reserves what it takes to handle this many bytes of JSON.
    pub fn grow_for_json(&self, bytes: usize) -> Result<(), ApiError> {
        self.grow(bytes.saturating_mul(JSON_COPIES))
    }
}

impl<S: Sync> FromRequestParts<S> for Reservation {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Self::of(&parts.extensions)
    }
}

#[cfg(test)]
mod tests {
    use super::super::quota::Quota;
    use super::*;

    #[test]
    fn memory_needs_room_for_both_the_tenant_and_the_sandbox_and_a_refusal_takes_none() {
        let quota = Quota::new(200, Default::default());
        let sandbox = Arc::new(Semaphore::new(60));
        let inside = Reservation::new(quota.permit("red"), Some(sandbox.clone()), Counter::default());
        let outside = Reservation::new(quota.permit("red"), None, Counter::default());
        inside.grow(20).and(inside.grow(20)).and(outside.grow(50)).unwrap();
        assert!(inside.sibling().grow(21).unwrap_err().message.contains("this sandbox"));
        assert!(inside.grow(11).unwrap_err().message.contains("your requests"));
        assert_eq!(sandbox.available_permits(), 20);
        drop(inside);
        outside.grow(50).unwrap();
        assert_eq!(sandbox.available_permits(), 60);
    }
}
