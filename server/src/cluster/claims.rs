//! Gives each session, each idempotency key and each tenant's builds one server, which then deals with races as a
//! single host does.
//!
//! While a key has a sandbox, its requests follow that. Otherwise they go to the server in its claim, and only that one
//! may give it a new sandbox.

use std::sync::Arc;

use thawbox_cluster::objects::{ClaimSpec, Purpose};
use thawbox_cluster::{Error, Stored};

use super::context::Context;
use crate::error::ApiError;
use crate::sandboxes::record::{Key, LostSandbox};
use crate::sandboxes::sessions::SessionStore;
use crate::time;

pub type Claim = Arc<Stored<ClaimSpec>>;

/// What a claim is for.
pub struct ClaimKey {
    pub tenant: String,
    /// `None` for the tenant's builds.
    pub key: Option<Key>,
}

impl ClaimKey {
    pub fn name(&self, context: &Context) -> String {
        match &self.key {
            Some(Key::Session(key)) => context.key.object_name("session", &[&self.tenant, key]),
            Some(Key::Idempotency(key)) => context.key.object_name("idempotency", &[&self.tenant, key]),
            None => context.key.object_name("builds", &[&self.tenant]),
        }
    }

    /// Makes the claim this server's, unless another that is alive has it. `known` is its latest version.
    pub async fn take(&self, context: &Context, known: Option<Claim>) -> Result<Claim, ApiError> {
        let server = Some(context.membership.id.clone());
        let updated = time::now();
        let taken = match known {
            Some(claim) if claim.spec.server == server => Some(claim),
            Some(claim) if context.membership.alive(claim.spec.server.as_deref()).await?.is_some() => None,
            Some(claim) => {
                context.claims.update(&claim, ClaimSpec { server, updated, ..claim.spec.clone() }).await?
            }
            None => {
                let purpose = match self.key {
                    Some(Key::Session(_)) => Purpose::Session,
                    Some(Key::Idempotency(_)) => Purpose::Idempotency,
                    None => Purpose::Builds,
                };
                let spec = ClaimSpec {
                    purpose,
                    tenant: self.tenant.clone(),
                    server,
                    updated,
                    ..ClaimSpec::default()
                };
                context.claims.create(&self.name(context), spec).await?
            }
        };
        taken.ok_or_else(ApiError::moved)
    }

    /// Puts in the home folder what the `claim` of a session with no sandbox says of its last one.
    pub fn recall_loss(&self, context: &Context, claim: Option<&Claim>) -> Result<(), ApiError> {
        let Some(Key::Session(key)) = &self.key else { return Ok(()) };
        let lost = claim.map(|claim| &claim.spec).and_then(|spec| {
            Some(LostSandbox {
                sandbox_id: spec.sandbox.clone()?,
                time: spec.lost_at.clone().unwrap_or_else(|| time::rfc3339(spec.updated)),
                reason: spec
                    .lost_because
                    .clone()
                    .unwrap_or("it has ended, for a reason that is not known".into()),
            })
        });
        Ok(tokio::task::block_in_place(|| {
            SessionStore(context.node.home.clone()).set_loss(&self.tenant, key, lost)
        })?)
    }
}

/// The id of the claim's sandbox, unless that is gone.
pub async fn sandbox_of(
    context: &Context,
    claim: &Claim,
    may_be_stale: bool,
) -> Result<Option<String>, Error> {
    let Some(id) = claim.spec.sandbox.clone().filter(|_| claim.spec.lost_at.is_none()) else {
        return Ok(None);
    };
    let exists =
        may_be_stale && context.sandboxes.get(&id).is_some() || context.sandboxes.fetch(&id).await?.is_some();
    Ok(exists.then_some(id))
}

/// Gives the claim `name` the new sandbox `id`, and returns what it was before. `has_ended_here` tells of a sandbox
/// whose object is still to be deleted.
pub async fn bind(
    context: &Context,
    name: &str,
    id: &str,
    has_ended_here: impl Fn(&str) -> bool,
) -> Result<ClaimSpec, ApiError> {
    loop {
        let claim = context.claims.get(name).filter(|claim| context.is_own(&claim.spec.server));
        let claim = claim.ok_or_else(ApiError::moved)?;
        if sandbox_of(context, &claim, false).await?.is_some_and(|earlier| !has_ended_here(&earlier)) {
            return Err(ApiError::moved());
        }
        let spec = ClaimSpec {
            sandbox: Some(id.into()),
            lost_at: None,
            lost_because: None,
            updated: time::now(),
            ..claim.spec.clone()
        };
        if context.claims.update(&claim, spec).await?.is_some() {
            return Ok(claim.spec.clone());
        }
    }
}

/// For the end of the sandbox `id`. If it never ran, the claim `name` goes back to what it was `before`.
pub async fn unbind(context: &Context, name: &str, id: &str, before: Option<ClaimSpec>) -> Result<(), Error> {
    let mut known = context.claims.fetch(name).await?;
    while let Some(claim) = known.filter(|claim| claim.spec.sandbox.as_deref() == Some(id)) {
        let is_done = match (&before, claim.spec.purpose) {
            (Some(before), _) => context.claims.update(&claim, before.clone()).await?.is_some(),
            (None, Purpose::Session) => {
                let LostSandbox { time: at, reason, .. } =
                    SessionStore(context.node.home.clone()).explain(id.into());
                let spec = ClaimSpec {
                    lost_at: Some(at),
                    lost_because: Some(reason),
                    updated: time::now(),
                    ..claim.spec.clone()
                };
                context.claims.update(&claim, spec).await?.is_some()
            }
            (None, _) => context.claims.delete(&claim).await?,
        };
        known = context.claims.get(name).filter(|_| !is_done);
    }
    Ok(())
}

/// Lets another server have a claim, unless it has changed since.
pub async fn give_up(context: &Context, claim: &Claim) -> Result<(), Error> {
    context.claims.update(claim, ClaimSpec { server: None, ..claim.spec.clone() }).await.map(drop)
}

/// Forgets a session that its client has ended, unless it has a sandbox again.
pub async fn forget(context: &Context, name: &str) -> Result<(), Error> {
    if let Some(claim) = context.claims.fetch(name).await?
        && sandbox_of(context, &claim, false).await?.is_none()
    {
        context.claims.delete(&claim).await?;
    }
    Ok(())
}
