//! Any key of a tenant can read the tokens of its sandboxes, so they are replaced when one of those keys is withdrawn.

use thawbox_api::Error;
use thawbox_api::id::random_hex;

use super::managed::{ManagedSandbox, SandboxState};
use super::record::ServerRecord;
use super::registry::Registry;
use crate::tenants::Tenants;

const TOKEN_BYTES: usize = 24;

/// Gives the sandbox with this `id` new tokens, which its tenant's current keys can read.
pub fn issue(tenants: &Tenants, id: &str, record: &mut ServerRecord) -> Result<(), Error> {
    record.access_token = random_hex(TOKEN_BYTES)?;
    record.traffic_token = random_hex(TOKEN_BYTES)?;
    record.key_fingerprints = tenants.key_fingerprints(&record.tenant, id);
    Ok(())
}

pub fn review_all(tenants: &Tenants, registry: &Registry) {
    for sandbox in registry.all() {
        if !matches!(sandbox.state(), SandboxState::Starting) {
            review(tenants, &sandbox);
        }
    }
}

/// Notes its tenant's new keys, and replaces its tokens if a key has gone.
pub fn review(tenants: &Tenants, sandbox: &ManagedSandbox) {
    let old = sandbox.record().key_fingerprints.clone();
    let new = tenants.key_fingerprints(&sandbox.tenant, &sandbox.id);
    // A record of the first release lists no keys, but its tenant had at least one.
    let is_withdrawn = new.is_empty() || !old.is_subset(&new);
    // If a change cannot be stored, the next server makes it again.
    if is_withdrawn {
        let stored = sandbox.update(|record| sandbox.log_failure(issue(tenants, &sandbox.id, record)));
        sandbox.log_failure(stored);
        tracing::info!(sandbox = sandbox.id, tenant = sandbox.tenant, "tokens_replaced");
    } else if new != old {
        sandbox.log_failure(sandbox.update(|record| record.key_fingerprints = new));
    }
}
