//! `setup`.

use thawbox_builder::BuiltIn;
use thawbox_kernel::Recipe;
use thawbox_sandbox::{Config, Host};
use thawbox_supervisor::Node;
use thawbox_vmm_client::spawn_blocking;

use crate::doctor::{self, Health};
use crate::stdio::say;

/// Builds what the first sandbox would have to wait for, and starts one to prove it.
/// With a `recipe`, the kernel that it describes is the one that sandboxes use from then on.
pub async fn setup(
    host: &Host,
    recipe: Option<Recipe>,
    templates: &[String],
    config: &Config,
) -> anyhow::Result<()> {
    let node: &Node = host.as_ref();
    let spec = node.resolve(config)?;
    if let Some(recipe) = recipe {
        let cache = node.seeded_cache();
        spawn_blocking(move || thawbox_kernel::setup(&cache, &recipe, &say)).await?;
    }
    host.start(spec.config()).await?.remove().await?;
    for template in templates.iter().filter_map(|name| BuiltIn::named(name)) {
        template.build(node, config).await?;
    }
    for check in doctor::check(node).await {
        if check.name != "kvm" && check.health != Health::Ok {
            say(&check.detail);
        }
    }
    say("ready");
    Ok(())
}
