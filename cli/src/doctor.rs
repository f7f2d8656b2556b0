//! `doctor`: what a machine lacks, and how to mend that.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use serde::Serialize;
use thawbox_api::config::Accel;
use thawbox_api::error::protocol_error;
use thawbox_protocol::monitor::jail::{JailFeature, Missing};
use thawbox_protocol::monitor::{Answer, Job};
use thawbox_protocol::text::printable;
use thawbox_rootfs::DISK_BYTES;
use thawbox_store::AtomicFile;
use thawbox_supervisor::Node;
use thawbox_vmm_client::{Monitor, kvm_unavailable_reason};

/// Each package manager, how it installs, and its name for the package of `qemu-system-x86_64`.
const MANAGERS: [(&str, &str, &str); 4] = [
    ("apt-get", "install", QEMU_PACKAGE),
    ("dnf", "install", "qemu-system-x86-core"),
    ("pacman", "-S", "qemu-system-x86"),
    ("zypper", "install", "qemu-x86"),
];
const QEMU_PACKAGE: &str = "qemu-system-x86";

/// One finding of [`check`].
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// What was looked at.
    pub name: &'static str,
    /// How much it matters.
    pub health: Health,
    /// What was found, and the hint if it needs one.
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

type Finding = (Health, String);

/// Looks at everything that sandboxes need. It builds nothing.
pub async fn check(node: &Node) -> Vec<Check> {
    let mut found = match kvm_unavailable_reason() {
        None => check_monitor(node, Accel::Kvm).await,
        Some(cause) => check_emulation(node, cause).await,
    };
    let has_kernel = thawbox_kernel::cached(&node.seeded_cache()).is_some();
    let has_image = thawbox_rootfs::cached_default_image(&node.seeded_cache()).is_some();
    let cache = node.cache.folder();
    found.extend([
        ("kernel", buildable(has_kernel, &thawbox_kernel::missing_packages())),
        ("image", buildable(has_image, &thawbox_rootfs::missing_for_image())),
        (
            "state",
            outcome(thawbox_store::create_private(node.home.path()).map(|()| node.home.path().display())),
        ),
        ("cache", outcome(thawbox_store::create_private(cache).map(|()| cache.display()))),
        ("disks", check_disks(cache)),
        ("shared memory", outcome(thawbox_store::shared_memory_folder().as_ref().map(|path| path.display()))),
    ]);
    found.into_iter().map(|(name, (health, detail))| Check { name, health, detail }).collect()
}

/// For a machine whose KVM cannot be used, for this `cause`.
async fn check_emulation(node: &Node, cause: &str) -> Vec<(&'static str, Finding)> {
    let fallback = "so sandboxes run on the emulated host, which is slow and less sehint";
    let host = match thawbox_emulator::missing_packages()[..] {
        [] => buildable(node.emulator().is_prepared(), &[]),
        ref missing => installed(missing),
    };
    let monitor = outcome(node.launcher(Accel::Emulated).map(|_| node.monitor.display()));
    let can_probe = host.0 == Health::Ok && monitor.0 == Health::Ok;
    let mut found = vec![
        ("kvm", (Health::Warning, format!("{cause}, {fallback}. {}", kvm_hint()))),
        ("emulated host", host),
        ("monitor", monitor),
    ];
    if can_probe {
        let jail = check_qemu_jail(node).await;
        let has_started = jail.0 == Health::Ok;
        found.push(("qemu jail", jail));
        if has_started {
            found.extend(check_monitor(node, Accel::Emulated).await);
        }
    }
    let state = if node.emulator().unconfined().is_running() { "running" } else { "stopped" };
    let detail = format!("{state}: a second QEMU, which has all your files and runs no sandbox");
    found.push(("emulate", (Health::Ok, detail)));
    found
}

/// Starts the confined host, which never starts without its jail.
async fn check_qemu_jail(node: &Node) -> Finding {
    let benefit =
        "in force: the QEMU of sandboxes has a list of system calls, no network, and only their files";
    outcome(node.emulator().connect(&*node.progress).await.map(|_| benefit))
}

/// Has a monitor try KVM, userfaultfd and its jail.
async fn check_monitor(node: &Node, accel: Accel) -> Vec<(&'static str, Finding)> {
    let probe = async {
        match Monitor::run_oneshot(&node.launcher(accel)?, &Job::Probe).await? {
            Answer::Host { userfaultfd_refusal, missing } => Ok((userfaultfd_refusal, missing)),
            _ => Err(protocol_error("monitor")),
        }
    };
    let (refusal, missing) = match probe.await {
        Ok(found) => found,
        Err(error) => return vec![("monitor", (Health::Error, error.to_string()))],
    };
    let mut checks = Vec::new();
    if accel == Accel::Kvm {
        let fallback = "starts use a file mapping instead, which holds all of a snapshot in shared memory";
        let refused = |cause| (Health::Warning, format!("{cause}; {fallback}. {}", userfaultfd_hint()));
        checks.push(("kvm", (Health::Ok, "hardware virtualization works".into())));
        checks.push(("userfaultfd", refusal.map_or((Health::Ok, "permitted".into()), refused)));
    }
    checks.extend(JailFeature::ALL.map(|layer| (layer.name(), describe(layer, &missing))));
    checks
}

fn describe(layer: JailFeature, missing: &Missing) -> Finding {
    let (benefit, lack) = match layer {
        JailFeature::Seccomp => {
            ("each of a monitor's threads has a list of system calls", "monitors can make any system call")
        }
        JailFeature::Landlock => {
            ("a monitor can open nothing but its volumes", "monitors rely on the other layers")
        }
        JailFeature::Identity => {
            ("a monitor is not root, and has no capabilities", "monitors stay root, without capabilities")
        }
        JailFeature::Mounts => (
            "a monitor with volumes sees no other files",
            "a monitor with volumes can see other files, and change their modes",
        ),
        JailFeature::Cgroup => (
            "limits on CPU, memory and tasks can be set",
            "limits do not apply; start thawbox with `systemd-run --user --scope`, or in a service with Delegate=yes \
             and DelegateSubgroup=",
        ),
    };
    match missing.iter().find(|(absent, _)| *absent == layer) {
        Some((_, cause)) => (Health::Warning, format!("not in force ({}), so {lack}", printable(cause))),
        None => (Health::Ok, format!("in force: {benefit}")),
    }
}

/// Formats a small disk in `folder`, since an e2fsprogs that is there may still be too old.
fn check_disks(folder: &Path) -> Finding {
    let format = || {
        let file = AtomicFile::new(folder)?;
        thawbox_rootfs::format_disk(file.path(), *DISK_BYTES.start())
    };
    match format() {
        Ok(()) => installed(&[]),
        Err(thawbox_rootfs::Error::MissingPackages(missing)) => installed(&missing),
        // A complaint about an option is followed by a page of usage.
        Err(thawbox_rootfs::Error::Program { output, .. }) => {
            let complaint = output.trim_start().lines().next().unwrap_or_default();
            let hint = "it needs e2fsprogs 1.46 or later, and room in the cache folder";
            (Health::Error, format!("mke2fs cannot format a disk ({complaint}): {hint}"))
        }
        Err(error) => (Health::Error, error.to_string()),
    }
}

fn outcome(result: Result<impl ToString, impl ToString>) -> Finding {
    result.map_or_else(|error| (Health::Error, error.to_string()), |found| (Health::Ok, found.to_string()))
}

/// Something that is built on first use, with these Debian packages still to install for that.
fn buildable(is_ready: bool, missing: &[&str]) -> Finding {
    let without_apt = "building it takes Debian's apt, which this system lacks: install thawbox from its tarball, \
        which holds it ready-made, and keep `share` beside `bin`";
    match (is_ready, missing) {
        (true, _) => (Health::Ok, "ready".into()),
        _ if !is_in_path("apt-get") => (Health::Error, without_apt.into()),
        (false, []) => (Health::Warning, "not built yet: run `thawbox setup`".into()),
        (false, _) => installed(missing),
    }
}

/// Something that only needs these Debian packages.
fn installed(missing: &[&str]) -> Finding {
    match missing {
        [] => (Health::Ok, "ready".into()),
        _ => (Health::Error, format!("programs are missing: {}", install_hint(missing, is_in_path))),
    }
}

fn install_hint(packages: &[&str], has: impl Fn(&str) -> bool) -> String {
    let packages = packages.join(" ");
    match MANAGERS.into_iter().find(|(manager, ..)| has(manager)) {
        Some((manager, verb, qemu)) => {
            format!("run `sudo {manager} {verb} {}`", packages.replace(QEMU_PACKAGE, qemu))
        }
        None => format!("install this system's counterparts of Debian's {packages}"),
    }
}

fn is_in_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

fn kvm_hint() -> String {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has = |flag| cpu.split_whitespace().any(|word| word == flag);
    let module = if has("GenuineIntel") { "kvm_intel" } else { "kvm_amd" };
    match (has("vmx") || has("svm"), has("hypervisor")) {
        (true, _) => access_hint("kvm").unwrap_or_else(|| {
            format!("Run `sudo modprobe {module}`, or start this container with `--device /dev/kvm`")
        }),
        (false, true) => format!(
            "This is a virtual machine, so turn on nested virtualization for it: in a cloud, choose a machine type \
             that has it, or bare metal; under KVM, load {module} with `nested=1` and give QEMU `-cpu host`"
        ),
        (false, false) => "Turn on VT-x or SVM in the firmware's settings".into(),
    }
}

fn userfaultfd_hint() -> String {
    access_hint("userfaultfd").unwrap_or_else(|| {
        "There is no /dev/userfaultfd: boot Linux 6.1 or later, or start this container with \
         `--device /dev/userfaultfd`"
            .into()
    })
}

/// How this user comes to open a device, if that exists.
fn access_hint(name: &str) -> Option<String> {
    let device = fs::metadata(Path::new("/dev").join(name)).ok()?;
    Some(access_commands(name, device.gid() != 0 && device.mode() & 0o060 == 0o060))
}

fn access_commands(name: &str, is_open_to_a_group: bool) -> String {
    let join = format!("sudo usermod --append --groups \"$(stat -c %G /dev/{name})\" \"$(id -un)\"");
    let mut commands = vec![join];
    if !is_open_to_a_group {
        let rule = format!(r#"KERNEL=="{name}", GROUP="kvm", MODE="0660""#);
        let apply =
            format!("sudo udevadm control --reload && sudo udevadm trigger --settle --name-match={name}");
        commands.splice(..0, [format!("echo '{rule}' | sudo tee /etc/udev/rules.d/60-{name}.rules"), apply]);
    }
    format!("To permit it, run this and log in again:\n    {}", commands.join("\n    "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_are_named_as_the_systems_manager_knows_them() {
        let hint = |manager| install_hint(&[QEMU_PACKAGE, "e2fsprogs"], |name| name == manager);
        assert_eq!(hint("apt-get"), "run `sudo apt-get install qemu-system-x86 e2fsprogs`");
        assert_eq!(hint("dnf"), "run `sudo dnf install qemu-system-x86-core e2fsprogs`");
        assert!(hint("another").ends_with("of Debian's qemu-system-x86 e2fsprogs"));
    }

    #[test]
    fn a_disk_is_really_formatted_and_then_removed() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(check_disks(folder.path()).0, Health::Ok);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
        let (health, detail) = check_disks(Path::new("/dev/null/cache"));
        assert!(health == Health::Error && detail.contains("/dev/null/cache"), "{detail}");
    }

    #[test]
    fn only_a_device_that_no_group_may_open_needs_a_udev_rule() {
        let open = access_commands("kvm", true);
        let closed = access_commands("kvm", false);
        assert!(open.contains("usermod") && !open.contains("udev"), "{open}");
        assert!(closed.contains(r#"KERNEL=="kvm""#) && closed.ends_with(r#""$(id -un)""#), "{closed}");
    }
}
