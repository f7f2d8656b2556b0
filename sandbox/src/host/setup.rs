//! Getting a machine ready.

use thawbox_machine::unblock;

use super::Host;
use crate::{Config, Error, KernelRecipe};

impl Host {
    /// Builds what the first sandbox would have to wait for, and starts one to prove it.
    /// With a `recipe`, the kernel that it describes is the one that sandboxes use from then on.
    #[doc(hidden)]
    pub async fn setup(&self, recipe: Option<KernelRecipe>, config: &Config) -> Result<(), Error> {
        let config = Config { accel: Some(self.choose_accel(config.accel)?), ..self.admit(config)? };
        if let Some(recipe) = recipe {
            let (cache, progress) = (self.seeded_cache(), self.progress.clone());
            unblock(move || thawbox_kernel::setup(&cache, &recipe, &*progress)).await?;
        }
        self.start(&config).await?.remove().await
    }
}
