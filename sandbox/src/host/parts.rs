//! Turns settings into the parts that a machine is made of.

use std::sync::Arc;
use std::time::Duration;

use thawbox_emulator::{Emulator, FIXED_ADDRESSES};
use thawbox_machine::{Blueprint, Monitor, Platform, hardware_refusal, unblock};
use thawbox_protocol::monitor::Job;
use thawbox_rootfs::Settings;
use thawbox_snapshot::Manifest;
use thawbox_store::Blob;

use super::Host;
use crate::{Accel, Config, Error, Jail};

const BOOT_TIMEOUT: Duration = Duration::from_secs(30);
const EMULATED_BOOT_TIMEOUT: Duration = Duration::from_secs(300);

impl Host {
    /// Decides between KVM and emulation.
    #[doc(hidden)]
    pub fn choose_accel(&self, wanted: Option<Accel>) -> Result<Accel, Error> {
        match (wanted.unwrap_or(Accel::Auto), hardware_refusal()) {
            (Accel::Emulated, _) => Ok(Accel::Emulated),
            (_, None) => Ok(Accel::Kvm),
            (Accel::Kvm, Some(cause)) => Err(Error::NoKvm(cause)),
            (Accel::Auto, Some(cause)) => {
                (self.progress)(&format!("{cause}; using the emulated host, which is slow and less secure"));
                Ok(Accel::Emulated)
            }
        }
    }

    /// Where monitors run under `accel`, which has been chosen.
    #[doc(hidden)]
    pub fn platform(&self, accel: Accel) -> Result<Platform, Error> {
        if !self.monitor.exists() {
            return Err(Error::NotInstalled(self.monitor.clone()));
        }
        let emulator = (accel == Accel::Emulated).then(|| self.emulator());
        Ok(Platform {
            cache: self.cache.clone(),
            monitor: self.monitor.clone(),
            emulator,
            jail: Jail::On,
            progress: self.progress.clone(),
        })
    }

    /// For a sandbox with these settings.
    pub(crate) fn platform_for(&self, config: &Config) -> Result<Platform, Error> {
        Ok(Platform {
            jail: config.jail.unwrap_or_default(),
            ..self.platform(self.choose_accel(config.accel)?)?
        })
    }

    pub(super) fn emulator(&self) -> Emulator {
        let broker =
            [self.program.as_os_str(), "emulate".as_ref(), "--broker".as_ref(), self.cache.folder().as_ref()];
        Emulator::new(self.seeded_cache(), broker.map(ToOwned::to_owned).into())
    }

    /// Finds the kernel and the image that `config` asks for, and builds them if need be.
    #[doc(hidden)]
    pub async fn blueprint(&self, config: &Config) -> Result<Blueprint, Error> {
        Ok(self.parts(config).await?.0)
    }

    /// As [`Self::blueprint`], with the image's settings.
    pub(crate) async fn parts(&self, config: &Config) -> Result<(Blueprint, Settings), Error> {
        let (image, settings) = self.image(config.image.as_deref()).await?;
        let (image, kernel) = (Arc::new(image), Arc::new(self.kernel(config).await?));
        // Somebody who watches a boot wants to see it.
        let loud = config.cold == Some(true) && config.console.is_some();
        let is_emulated = config.accel == Some(Accel::Emulated);
        let arguments = [
            loud.then_some("loglevel=7"),
            is_emulated.then_some(FIXED_ADDRESSES),
            config.kernel_args.as_deref(),
        ];
        let patience = if is_emulated { EMULATED_BOOT_TIMEOUT } else { BOOT_TIMEOUT };
        let blueprint = Blueprint {
            shape: config.shape(),
            kernel,
            image,
            arguments: arguments.into_iter().flatten().collect::<Vec<_>>().join(" "),
            patience: config.boot_timeout.map_or(patience, |time| time.0),
        };
        Ok((blueprint, settings))
    }

    async fn kernel(&self, config: &Config) -> Result<Blob, Error> {
        if let Some(path) = &config.kernel {
            return Ok(self.cache.copy_of(path)?);
        }
        let (cache, progress) = (self.seeded_cache(), self.progress.clone());
        if let Some(kernel) = thawbox_kernel::cached(&cache) {
            return Ok(kernel);
        }
        Ok(unblock(move || thawbox_kernel::current(&cache, &*progress)).await?)
    }

    /// Frees the shared memory that restores of a snapshot have used, once their sandboxes end.
    pub(crate) async fn unstage(&self, manifest: &Manifest) {
        let places = [Some(Accel::Kvm), self.is_emulating().then_some(Accel::Emulated)];
        for platform in places.into_iter().flatten().filter_map(|accel| self.platform(accel).ok()) {
            // What is left behind is evicted when the room is needed.
            let _ = Monitor::errand(&platform, &Job::Unstage(manifest.encode().into())).await;
        }
    }
}
