//! Any key of a tenant can read the tokens of its sandboxes, so they are replaced when one of those keys is withdrawn.

use thawbox_api::Error;
use thawbox_api::id::random_hex;

use super::managed::{ManagedSandbox, SandboxState};
use super::record::ServerRecord;
use super::registry::Registry;
use crate::tenants::Tenants;

const TOKEN_DIGITS: usize = 48;
const SALT_BYTES: usize = 16;

/// Gives the sandbox with this `id` new tokens, which its tenant's current keys can read.
pub fn issue(tenants: &Tenants, id: &str, record: &mut ServerRecord) -> Result<(), Error> {
    record.token_salt = random_hex(SALT_BYTES)?;
    record.access_token = access_token(tenants, id, &record.token_salt);
    record.traffic_token = derive(tenants, "traffic", id, &record.token_salt);
    record.key_fingerprints = tenants.key_fingerprints(&record.tenant, id);
    Ok(())
}

/// Any server with the same signing key can work it out, so a signed URL leads to its sandbox from all of them.
pub fn access_token(tenants: &Tenants, id: &str, salt: &str) -> String {
    derive(tenants, "access", id, salt)
}

fn derive(tenants: &Tenants, purpose: &str, id: &str, salt: &str) -> String {
    blake3::keyed_hash(&tenants.signing_key, format!("{purpose} {id} {salt}").as_bytes()).to_hex()
        [..TOKEN_DIGITS]
        .into()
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
