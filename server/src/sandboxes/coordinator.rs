//! What a server must agree on with others. On a single host there are none, and every answer is yes.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ok};
use serde_json::Value;

use super::listing::Listing;
use super::managed::ManagedSandbox;
use crate::error::ApiError;

pub type Agreement<'a, T = ()> = BoxFuture<'a, Result<T, ApiError>>;

/// Counts as one of a tenant's running sandboxes until it is dropped.
pub type BuildPermit = Box<dyn Send>;

pub trait Coordinator: Send + Sync {
    /// Fails if the tenant runs as many sandboxes as it may. It reserves nothing.
    fn check_ceiling<'a>(&'a self, tenant: &'a str) -> Agreement<'a>;

    /// Makes this the only server that runs a sandbox which is about to start or resume, within its tenant's ceiling.
    fn admit<'a>(&'a self, sandbox: &'a Arc<ManagedSandbox>) -> Agreement<'a>;

    /// The same for the build with this `id`.
    fn admit_build<'a>(&'a self, tenant: &'a str, id: &'a str) -> Agreement<'a, BuildPermit>;

    /// Waits until what has become of a sandbox would outlast this server.
    fn commit<'a>(&'a self, sandbox: &'a ManagedSandbox) -> Agreement<'a>;

    /// Waits until every server has the snapshots with these `names` as this one has them now, or lacks them.
    fn publish<'a>(&'a self, names: &'a [String]) -> Agreement<'a>;

    /// Waits until the tenant's sandboxes on the other servers have its secrets as they are now.
    fn deliver_secrets<'a>(&'a self, tenant: &'a str) -> Agreement<'a>;

    /// The first items of a listing among the tenant's sandboxes that are not on this server, each with its place.
    fn list_others<'a>(
        &'a self,
        tenant: &'a str,
        listing: &'a Listing,
    ) -> Agreement<'a, Vec<(String, Value)>>;

    /// How many of those are paused, or will be at their timeout.
    fn paused_elsewhere(&self, tenant: &str) -> usize;
}

/// The home folder is all there is.
pub struct SingleHost;

impl Coordinator for SingleHost {
    fn check_ceiling<'a>(&'a self, _: &'a str) -> Agreement<'a> {
        ok(()).boxed()
    }

    fn admit<'a>(&'a self, _: &'a Arc<ManagedSandbox>) -> Agreement<'a> {
        ok(()).boxed()
    }

    fn admit_build<'a>(&'a self, _: &'a str, _: &'a str) -> Agreement<'a, BuildPermit> {
        ok::<BuildPermit, _>(Box::new(())).boxed()
    }

    fn commit<'a>(&'a self, _: &'a ManagedSandbox) -> Agreement<'a> {
        ok(()).boxed()
    }

    fn publish<'a>(&'a self, _: &'a [String]) -> Agreement<'a> {
        ok(()).boxed()
    }

    fn deliver_secrets<'a>(&'a self, _: &'a str) -> Agreement<'a> {
        ok(()).boxed()
    }

    fn list_others<'a>(&'a self, _: &'a str, _: &'a Listing) -> Agreement<'a, Vec<(String, Value)>> {
        ok(Vec::new()).boxed()
    }

    fn paused_elsewhere(&self, _: &str) -> usize {
        0
    }
}
