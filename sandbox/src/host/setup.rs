//! Getting a machine ready, and telling what it lacks.

use serde::Serialize;
use thawbox_machine::{Monitor, hardware_refusal, unblock};
use thawbox_protocol::monitor::{Answer, Job};

use super::Host;
use crate::{Accel, Config, Error, KernelRecipe};

const UDEV_CURE: &str = "starts use a file mapping instead, which holds all of a snapshot in shared memory. \
    To permit it (Linux 6.1 or later), run:\n    \
    echo 'KERNEL==\"userfaultfd\", GROUP=\"kvm\", MODE=\"0660\"' | sudo tee /etc/udev/rules.d/60-userfaultfd.rules\n    \
    sudo udevadm control --reload && sudo udevadm trigger --name-match=userfaultfd";

/// One finding of [`Host::check`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at.
    pub name: &'static str,
    /// How much it matters.
    pub health: Health,
    /// What was found, and the cure if it needs one.
    pub detail: String,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Nothing to do.
    Ok,
    /// Sandboxes can run, but not at their best.
    Warning,
    /// Sandboxes cannot run.
    Error,
}

impl Host {
    /// Builds what the first sandbox would have to wait for, and starts one to prove it.
    /// With a `recipe`, the kernel that it describes is the one that sandboxes use from then on.
    pub async fn setup(&self, recipe: Option<KernelRecipe>, config: &Config) -> Result<(), Error> {
        let config = Config { accel: Some(self.choose_accel(config.accel)?), ..self.admit(config)? };
        if let Some(recipe) = recipe {
            let Self { cache, progress, .. } = self.clone();
            unblock(move || thawbox_kernel::setup(&cache, &recipe, &*progress)).await?;
        }
        self.start(&config).await?.remove().await
    }

    /// Looks at everything that sandboxes need. It builds nothing, and does not start the emulated host.
    pub async fn check(&self) -> Vec<Check> {
        let check = |name, (health, detail): (Health, String)| Check { name, health, detail };
        let mut checks = Vec::new();
        match hardware_refusal() {
            None => {
                checks.extend(self.check_monitor().await.into_iter().map(|(name, found)| check(name, found)))
            }
            Some(cause) => {
                let detail =
                    format!("{cause}, so sandboxes run on the emulated host, which is slow and less secure");
                checks.push(check("kvm", (Health::Warning, detail)));
                let missing = thawbox_emulator::missing_packages();
                let is_ready = missing.is_empty() && self.emulator().is_prepared();
                checks.push(check("emulated host", buildable(is_ready, &missing)));
                checks.push(check(
                    "monitor",
                    outcome(self.platform(Accel::Emulated).map(|_| self.monitor.display())),
                ));
            }
        }
        let has_kernel = thawbox_kernel::cached(&self.cache).is_some();
        checks.push(check("kernel", buildable(has_kernel, &thawbox_kernel::missing_packages())));
        let has_image = thawbox_rootfs::cached_default_image(&self.cache).is_some();
        checks.push(check("image", buildable(has_image, &thawbox_rootfs::missing_packages())));
        checks.push(check("state", outcome(self.registry().list().map(|_| self.home.display()))));
        let cache = self.cache.folder();
        checks.push(check("cache", outcome(thawbox_store::create_private(cache).map(|()| cache.display()))));
        let shared = thawbox_store::shared_memory_folder();
        checks.push(check("shared memory", outcome(shared.as_ref().map(|folder| folder.display()))));
        checks
    }

    async fn check_monitor(&self) -> Vec<(&'static str, (Health, String))> {
        let probe =
            async { Ok::<_, Error>(Monitor::errand(&self.platform(Accel::Kvm)?, &Job::Probe).await?) };
        let userfaultfd = match probe.await {
            Ok(Answer::Host { userfaultfd_refusal: None }) => (Health::Ok, "permitted".into()),
            Ok(Answer::Host { userfaultfd_refusal: Some(cause) }) => {
                (Health::Warning, format!("{cause}; {UDEV_CURE}"))
            }
            Ok(_) => return vec![("kvm", (Health::Error, Error::nonsense("monitor").to_string()))],
            Err(error) => return vec![("kvm", (Health::Error, error.to_string()))],
        };
        vec![("kvm", (Health::Ok, "hardware virtualization works".into())), ("userfaultfd", userfaultfd)]
    }
}

fn outcome(result: Result<impl ToString, impl ToString>) -> (Health, String) {
    result.map_or_else(|error| (Health::Error, error.to_string()), |found| (Health::Ok, found.to_string()))
}

/// Something that is built on first use, with these packages still to install for that.
fn buildable(is_ready: bool, missing: &[&str]) -> (Health, String) {
    match (is_ready, missing) {
        (true, _) => (Health::Ok, "ready".into()),
        (false, []) => (Health::Warning, "not built yet: run `thawbox setup`".into()),
        (false, _) => {
            (Health::Error, format!("programs are missing: run `sudo apt-get install {}`", missing.join(" ")))
        }
    }
}
