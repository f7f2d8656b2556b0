//! A tenant's ceiling on running sandboxes, across all servers.
//!
//! A tenant with a ceiling of N has N names for claims, and a sandbox runs only once it has created one of them.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;

use crate::objects::{ClaimSpec, Purpose};
use crate::{Collection, Error, MasterKey, Stored};

/// A seat is drawn from this many free ones, so that servers seldom try the same.
const CHOICES: usize = 32;

/// The seats, as one server sees them.
pub struct Seats {
    claims: Arc<Collection<ClaimSpec>>,
    key: MasterKey,
    server: String,
    /// What this server holds seats for, or is about to.
    holders: Arc<Mutex<Vec<String>>>,
}

/// A seat of this server's. One that is dropped stays taken until somebody finds it [unused](Seats::is_used).
pub struct Seat {
    holder: String,
    holders: Arc<Mutex<Vec<String>>>,
}

impl Seats {
    /// For the `server` with this id.
    pub fn new(claims: &Arc<Collection<ClaimSpec>>, key: &MasterKey, server: &str) -> Self {
        Self { claims: claims.clone(), key: key.clone(), server: server.into(), holders: Arc::default() }
    }

    /// The seats that a tenant is known to have taken.
    pub fn taken(&self, tenant: &str) -> Vec<Arc<Stored<ClaimSpec>>> {
        self.claims.filter(|claim| claim.spec.purpose == Purpose::Seat && claim.spec.tenant == tenant)
    }

    /// A seat for the sandbox or the build `holder`, unless the tenant is known to have all of its `ceiling`.
    /// A sandbox that moves keeps the one that it had.
    pub async fn take(&self, tenant: &str, ceiling: usize, holder: &str) -> Result<Option<Seat>, Error> {
        lock(&self.holders).push(holder.into());
        let seat = Seat { holder: holder.into(), holders: self.holders.clone() };
        let prefix = self.key.object_name("seat", &[tenant]);
        loop {
            let spec = ClaimSpec {
                purpose: Purpose::Seat,
                tenant: tenant.into(),
                server: Some(self.server.clone()),
                sandbox: Some(holder.into()),
                updated: crate::now(),
                ..ClaimSpec::default()
            };
            let taken = self.taken(tenant);
            let written = if let Some(own) = taken.iter().find(|seat| seat.spec.sandbox == spec.sandbox) {
                self.claims.update(own, spec).await?
            } else if taken.len() < ceiling {
                let names: HashSet<_> = taken.iter().map(|seat| &seat.name).collect();
                let all = (0..ceiling).map(|number| format!("{prefix}-{number}"));
                let free = Vec::from_iter(all.filter(|name| !names.contains(name)).take(CHOICES));
                self.claims.create(&free[fastrand::usize(..free.len())], spec).await?
            } else {
                return Ok(None);
            };
            if written.is_some() {
                return Ok(Some(seat));
            }
        }
    }

    /// Frees a seat at once.
    pub async fn release(&self, tenant: &str, seat: Seat) -> Result<(), Error> {
        let claims = self.taken(tenant);
        let is_it = |claim: &&Arc<Stored<ClaimSpec>>| {
            claim.spec.sandbox.as_ref() == Some(&seat.holder)
                && claim.spec.server.as_ref() == Some(&self.server)
        };
        for claim in claims.iter().filter(is_it) {
            self.claims.delete(claim).await?;
        }
        Ok(())
    }

    /// Whether this server still uses a seat that it has taken.
    pub fn is_used(&self, seat: &ClaimSpec) -> bool {
        seat.sandbox.as_ref().is_some_and(|holder| lock(&self.holders).contains(holder))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut holders = lock(&self.holders);
        if let Some(index) = holders.iter().position(|holder| *holder == self.holder) {
            holders.swap_remove(index);
        }
    }
}
