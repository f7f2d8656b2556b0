//! `doctor`: what a machine lacks, and how to mend that.

mod apparmor;
mod hints;
mod self_test;
mod tuning;

use std::path::Path;

use clap::Args;
use hints::{install_hint, is_in_path, kvm_hint, userfaultfd_hint};
use serde::Serialize;
use thawbox_api::config::Accel;
use thawbox_api::error::protocol_error;
use thawbox_protocol::monitor::jail::{JailFeature, Missing};
use thawbox_protocol::monitor::{Answer, Job};
use thawbox_protocol::text::printable;
use thawbox_rootfs::DISK_BYTES;
use thawbox_sandbox::Host;
use thawbox_store::AtomicFile;
use thawbox_supervisor::Node;
use thawbox_vmm_client::{Monitor, kvm_unavailable_reason};

use crate::args::Format;
use crate::listings;
use crate::signals::Signals;
use crate::stdio::print_line;

#[derive(Args)]
pub struct Options {
    /// Also start, save, fork and resume real sandboxes, and print a report for a bug
    #[arg(long)]
    self_test: bool,
    /// Only print the AppArmor profile that Ubuntu 24.04 and later need for these programs
    #[arg(long, conflicts_with_all = ["self_test", "json"])]
    apparmor_profile: bool,
    #[command(flatten)]
    format: Format,
}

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

/// Returns the exit status.
pub async fn doctor(host: &Host, options: Options) -> anyhow::Result<u8> {
    if options.apparmor_profile {
        print_line(apparmor::profile(&host.as_ref().monitor)?.trim_end())?;
        return Ok(0);
    }
    let mut found = Vec::new();
    if options.self_test {
        found.push(self_test::describe_host());
        match self_test::run(host, &mut Signals::catch()?).await? {
            Ok(results) => found.extend(results),
            Err(status) => return Ok(status),
        }
    }
    // The self-test has built what was missing, so these come second.
    found.extend(check(host.as_ref()).await);
    listings::checks(&found, options.format)
}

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
    let fallback = "so sandboxes run on the emulated host, which is slow and less secure";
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
    let connected = node.emulator().connect(&*node.progress).await;
    outcome(connected.map(|_| benefit).map_err(|error| format!("{error}{}", apparmor::hint())))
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
        checks.extend(tuning::check());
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
        Some((_, cause)) => {
            let hint = if layer == JailFeature::Mounts { apparmor::hint() } else { "" };
            (Health::Warning, format!("not in force ({}), so {lack}{hint}", printable(cause)))
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_really_formatted_and_then_removed() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(check_disks(folder.path()).0, Health::Ok);
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
        let (health, detail) = check_disks(Path::new("/dev/null/cache"));
        assert!(health == Health::Error && detail.contains("/dev/null/cache"), "{detail}");
    }
}
