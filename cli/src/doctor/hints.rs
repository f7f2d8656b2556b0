//! The commands that mend what a machine lacks.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

/// Each package manager, how it installs, and its name for the package of `qemu-system-x86_64`.
const MANAGERS: [(&str, &str, &str); 4] = [
    ("apt-get", "install", QEMU_PACKAGE),
    ("dnf", "install", "qemu-system-x86-core"),
    ("pacman", "-S", "qemu-system-x86"),
    ("zypper", "install", "qemu-x86"),
];
const QEMU_PACKAGE: &str = "qemu-system-x86";

pub fn install_hint(packages: &[&str], has: impl Fn(&str) -> bool) -> String {
    let packages = packages.join(" ");
    match MANAGERS.into_iter().find(|(manager, ..)| has(manager)) {
        Some((manager, verb, qemu)) => {
            format!("run `sudo {manager} {verb} {}`", packages.replace(QEMU_PACKAGE, qemu))
        }
        None => format!("install this system's counterparts of Debian's {packages}"),
    }
}

pub fn is_in_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

pub fn kvm_hint() -> String {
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

pub fn userfaultfd_hint() -> String {
    access_hint("userfaultfd").unwrap_or_else(|| {
        "There is no /dev/userfaultfd. Start this container with `--device /dev/userfaultfd`; or before Linux 6.1, run \
         `sudo sysctl vm.unprivileged_userfaultfd=1`, which permits it to every user"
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
    fn only_a_device_that_no_group_may_open_needs_a_udev_rule() {
        let open = access_commands("kvm", true);
        let closed = access_commands("kvm", false);
        assert!(open.contains("usermod") && !open.contains("udev"), "{open}");
        assert!(closed.contains(r#"KERNEL=="kvm""#) && closed.ends_with(r#""$(id -un)""#), "{closed}");
    }
}
