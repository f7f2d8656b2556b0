//! `policy`.

use clap::Args;
use serde_json::json;
use thawbox_sandbox::{Egress, Host};

use crate::args::RuleOptions;
use crate::stdio::print_line;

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
    let (sandbox, given) = (host.open(&id).await?, rules.into_egress());
    if none {
        sandbox.cut_off().await?;
    } else if add {
        sandbox.set_egress(&sandbox.config().await?.network.egress.and(given)).await?;
    } else if given != Egress::default() {
        sandbox.set_egress(&given).await?;
    }
    let config = sandbox.config().await?;
    let (network, egress) = (&config.network, &config.network.egress);
    let state = json!({
        "allow": egress.allow,
        "deny": egress.deny,
        "narrow": egress.narrow,
        "secrets": config.secrets,
        "hosts": network.hosts,
        "ports": network.ports,
    });
    Ok(print_line(&format!("{state:#}"))?)
}
