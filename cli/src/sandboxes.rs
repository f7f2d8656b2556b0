//! `ls` and `inspect`.

use clap::Args;
use serde_json::json;
use thawbox_sandbox::Host;

use crate::args::Format;
use crate::filter::Filters;
use crate::listings;
use crate::stdio::print_line;

const FILTERS: [&str; 11] =
    ["id", "name", "state", "tenant", "session", "user", "org", "template", "image", "port", "metadata.KEY"];

#[derive(Args)]
pub struct ListOptions {
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[arg(short, long, value_name = "KEY=VALUE", help = format!("Only those that match, by {}", FILTERS.join(", ")))]
    filter: Vec<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn list(host: &Host, ListOptions { quiet, filter, format }: ListOptions) -> anyhow::Result<()> {
    let filters = Filters::parse(&filter, &FILTERS)?;
    let mut sandboxes = host.list().await?;
    sandboxes.retain(|sandbox| filters.passes(sandbox));
    if quiet {
        return Ok(sandboxes.iter().try_for_each(|sandbox| print_line(&sandbox.id))?);
    }
    listings::sandboxes(&sandboxes, format)
}

pub async fn inspect(host: &Host, id: &str) -> anyhow::Result<()> {
    let (info, mut config) = host.inspect(id).await?;
    if let Some(config) = &mut config {
        // Any of these can hold a password.
        let proxy = config.network.proxy.as_mut().filter(|url| url.contains('@'));
        for secret in proxy.into_iter().chain(&mut config.alerts.webhook).chain(config.env.values_mut()) {
            *secret = "[redacted]".into();
        }
    }
    let mut all = json!(info);
    all["settings"] = serde_json::to_value(config)?;
    listings::print_json(&all)
}
