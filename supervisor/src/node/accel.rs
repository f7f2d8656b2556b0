//! Where monitors run: on this machine's KVM, or on the emulated host.

use std::sync::Arc;

use thawbox_api::Error;
use thawbox_api::config::{Accel, Jail};
use thawbox_emulator::{Emulator, FIXED_ADDRESSES, PROFILE_VARIABLE};
use thawbox_snapshot::Manifest;
use thawbox_vmm_client::{Fence, MonitorLauncher, NativeHost, Snapshot, kvm_unavailable_reason};

use super::Node;

impl Node {
    /// Decides between KVM and emulation.
    pub fn choose_accel(&self, wanted: Accel) -> Result<Accel, Error> {
        let is_asked_for = wanted == Accel::Auto && std::env::var_os(PROFILE_VARIABLE).is_some();
        match (wanted, kvm_unavailable_reason().or(is_asked_for.then_some("THAWBOX_EMULATED_HOST is set"))) {
            (Accel::Emulated, _) => Ok(Accel::Emulated),
            (_, None) => Ok(Accel::Kvm),
            (Accel::Auto, Some(cause)) => {
                (self.progress)(&format!("{cause}; using the emulated host, which is slow and less secure"));
                Ok(Accel::Emulated)
            }
            (_, Some(cause)) => Err(Error::NoKvm(cause)),
        }
    }

    /// Starts monitors under `accel`, which has been chosen.
    pub fn launcher(&self, accel: Accel) -> Result<MonitorLauncher, Error> {
        if !self.monitor.exists() {
            return Err(Error::NotInstalled(self.monitor.clone()));
        }
        Ok(MonitorLauncher {
            cache: self.cache.clone(),
            monitor: self.monitor.clone(),
            host: if accel == Accel::Emulated { Arc::new(self.emulator()) } else { Arc::new(NativeHost) },
            jail: Jail::On,
            progress: self.progress.clone(),
            fence: Fence::open(&self.home.fence())?,
        })
    }

    /// The emulated host on which sandboxes run.
    pub fn emulator(&self) -> Emulator {
        let broker =
            [self.program.as_os_str(), "emulate".as_ref(), "--broker".as_ref(), self.cache.folder().as_ref()];
        Emulator::new(self.seeded_cache(), broker.map(ToOwned::to_owned).into())
    }

    /// What a guest's kernel must be told under `accel`.
    pub(crate) fn kernel_args_for(accel: Accel) -> Option<&'static str> {
        (accel == Accel::Emulated).then_some(FIXED_ADDRESSES)
    }

    /// Frees the shared memory that only the restores of this snapshot have used, once their sandboxes end.
    pub async fn evict(&self, manifest: &Manifest) {
        // The older layers may be those of other snapshots.
        let own = &manifest.memory[manifest.memory.len().saturating_sub(1)..];
        let launchers =
            [Accel::Kvm, Accel::Emulated].into_iter().filter_map(|accel| self.launcher(accel).ok());
        for launcher in launchers.filter(|launcher| launcher.host.is_running()) {
            if let Err(error) = Snapshot::evict(own, &launcher).await {
                tracing::warn!(%error, "a snapshot's pages stay in shared memory until the room is needed");
            }
        }
    }
}
