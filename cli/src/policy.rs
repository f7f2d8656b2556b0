//! `policy`.

use clap::Args;
use serde_json::json;
use thawbox_sandbox::{Egress, Host};
use thawbox_vmm_client::spawn_blocking;

use crate::args::RuleOptions;
use crate::listings::print_json;

#[derive(Args)]
pub struct PolicyOptions {
    /// A sandbox's id or name
    id: String,
    /// Keep the rules that it has, and add these
    #[arg(long)]
    add: bool,
    /// Allow nothing, not even the destinations of its secrets
    #[arg(long, conflicts_with_all = ["add", "allow", "inspect", "deny"])]
    none: bool,
    #[command(flatten)]
    rules: RuleOptions,
}

pub async fn policy(
    host: &Host,
    PolicyOptions { id, add, none, rules }: PolicyOptions,
) -> anyhow::Result<()> {
    let sandbox = host.open(&id).await?;
    let given = rules.into_egress();
    let is_change = none || given != Egress::default();
    let (dir, _) = host.as_ref().sandboxes().find(sandbox.id())?;
    let lock = if is_change { Some(spawn_blocking(move || dir.lock_rules()).await?) } else { None };
    if none {
        sandbox.as_ref().deny_all().await?;
    } else if is_change && add {
        let mut egress = sandbox.config().await?.network.egress;
        // A server's client may change that meanwhile, and it stays if none is given.
        egress.narrow = None;
        sandbox.set_egress(&egress.and(given)).await?;
    } else if is_change {
        sandbox.set_egress(&given).await?;
    }
    drop(lock);
    let config = sandbox.config().await?;
    let network = &config.network;
    let egress = &config.network.egress;
    let state = json!({
        "allow": egress.allow,
        "deny": egress.deny,
        "narrow": egress.narrow,
        "secrets": config.secrets,
        "hosts": network.hosts,
        "ports": network.ports,
    });
    print_json(&state)
}
