//! Getting a machine ready, and telling what it lacks.

use serde::Serialize;
use thawbox_machine::{Monitor, hardware_refusal, printable, unblock};
use thawbox_protocol::jail::{Layer, Missing};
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

    /// Looks at everything that sandboxes need. It builds nothing.
    pub async fn check(&self) -> Vec<Check> {
        let check = |name, (health, detail): (Health, String)| Check { name, health, detail };
        let mut checks = Vec::new();
        match hardware_refusal() {
            None => checks.extend(
                self.check_monitor(Accel::Kvm).await.into_iter().map(|(name, found)| check(name, found)),
            ),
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
                if is_ready {
                    let found = self.check_monitor(Accel::Emulated).await;
                    checks.extend(found.into_iter().map(|(name, found)| check(name, found)));
                }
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

    /// Has a monitor try KVM, userfaultfd and its jail.
    async fn check_monitor(&self, accel: Accel) -> Vec<(&'static str, (Health, String))> {
        let probe = async {
            match Monitor::errand(&self.platform(accel)?, &Job::Probe).await? {
                Answer::Host { userfaultfd_refusal, missing } => Ok((userfaultfd_refusal, missing)),
                _ => Err(Error::nonsense("monitor")),
            }
        };
        let (refusal, missing) = match probe.await {
            Ok(found) => found,
            Err(error) => return vec![("monitor", (Health::Error, error.to_string()))],
        };
        let mut checks = Vec::new();
        if accel == Accel::Kvm {
            let refused = |cause| (Health::Warning, format!("{cause}; {UDEV_CURE}"));
            checks.push(("kvm", (Health::Ok, "hardware virtualization works".into())));
            checks.push(("userfaultfd", refusal.map_or((Health::Ok, "permitted".into()), refused)));
        }
        checks.extend(Layer::ALL.map(|layer| (layer.name(), describe(layer, &missing))));
        checks
    }
}

fn describe(layer: Layer, missing: &Missing) -> (Health, String) {
    let (gift, lack) = match layer {
        Layer::Seccomp => {
            ("each of a monitor's threads has a list of system calls", "monitors can make any system call")
        }
        Layer::Landlock => {
            ("a monitor can open nothing but its volumes", "monitors rely on the other layers")
        }
        Layer::Identity => {
            ("a monitor is not root, and has no capabilities", "monitors stay root, without capabilities")
        }
        Layer::Mounts => (
            "a monitor with volumes sees no other files",
            "a monitor with volumes can see other files, and change their modes",
        ),
        Layer::Cgroup => (
            "limits on CPU, memory and tasks can be set",
            "limits do not apply; start thawbox with `systemd-run --user --scope`, or in a service with Delegate=yes \
             and DelegateSubgroup=",
        ),
    };
    match missing.iter().find(|(absent, _)| *absent == layer) {
        Some((_, cause)) => (Health::Warning, format!("not in force ({}), so {lack}", printable(cause))),
        None => (Health::Ok, format!("in force: {gift}")),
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
