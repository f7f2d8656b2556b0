//! The settings of a host that cost each start milliseconds, or tens of them.

use std::fs;

use super::{Finding, Health};

/// Less holds hardly one snapshot. Docker's default is 64 MiB.
const MIN_SHARED_MEMORY: u64 = 512 << 20;

pub fn check() -> Vec<(&'static str, Finding)> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let shared_memory = rustix::fs::statvfs("/dev/shm").map_or(0, |room| room.f_blocks * room.f_frsize);
    judge(&release, shared_memory, |path| fs::read_to_string(path).unwrap_or_default())
}

/// For Linux `release`, with this much room in `/dev/shm`, and the files that `read` returns.
fn judge(release: &str, shared_memory: u64, read: impl Fn(&str) -> String) -> Vec<(&'static str, Finding)> {
    let mut numbers =
        release.split(|next: char| !next.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let version: [u32; 2] = [(); 2].map(|()| numbers.next().unwrap_or(0));
    let huge_pages = |name| read(&format!("/sys/kernel/mm/transparent_hugepage/{name}"));
    // KVM starts a thread for each VM, and moves that to the caller's cgroups. Linux 6.0 made such a move wait.
    let waits_for_rcu = ([6, 0]..[6, 12]).contains(&version)
        && read("/sys/module/kvm/parameters/nx_huge_pages").trim() != "never"
        && !read("/proc/self/mounts").contains("favordynmods");
    let faults = [
        (
            "prefaulting",
            version < [6, 11],
            "a start maps its pages into the guest ahead",
            "before Linux 6.11, each page that a guest first touches costs an exit, so starts are slower",
        ),
        (
            "vm creation",
            waits_for_rcu,
            "it waits for no grace period",
            "each start waits for an RCU grace period, which can take tens of milliseconds. Run \
             `sudo mount -o remount,favordynmods /sys/fs/cgroup` at each boot",
        ),
        (
            "huge pages",
            !huge_pages("enabled").contains("[madvise]") && !huge_pages("enabled").contains("[always]")
                || huge_pages("shmem_enabled").contains("[deny]"),
            "guests' memory can use them",
            "they are off, so guests take 512 times as many faults. In /sys/kernel/mm/transparent_hugepage, set `enabled` \
             to `madvise`, and `shmem_enabled` to anything but `deny`",
        ),
        (
            "shared pages",
            shared_memory < MIN_SHARED_MEMORY,
            "/dev/shm has room for them",
            "/dev/shm holds less than 512 MiB, so each start may have to copy its pages. Enlarge it; in Docker, with `--shm-size`",
        ),
    ];
    let finding = |(name, is_slow, good, bad): (_, bool, &str, &str)| {
        (name, if is_slow { (Health::Warning, bad.into()) } else { (Health::Ok, good.into()) })
    };
    faults.map(finding).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_slow_setting_is_found_until_it_is_cured() {
        let warnings = |release, shared_memory, files: &[(&str, &str)]| {
            let read = |path: &str| {
                files.iter().find(|file| path.ends_with(file.0)).map_or("", |file| file.1).into()
            };
            let found = judge(release, shared_memory, read).into_iter();
            Vec::from_iter(found.filter(|(_, (health, _))| *health != Health::Ok).map(|(name, _)| name))
                .join(", ")
        };
        let huge = ("/enabled", "always [madvise] never");
        assert_eq!(warnings("6.12.9-amd64", 1 << 30, &[huge]), "");
        assert_eq!(warnings("5.15.0-91-generic", 64 << 20, &[huge]), "prefaulting, shared pages");
        assert_eq!(
            warnings("6.8.0", 1 << 30, &[("/enabled", "[never]")]),
            "prefaulting, vm creation, huge pages"
        );
        for cure in
            [("nx_huge_pages", "never\n"), ("mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0")]
        {
            assert_eq!(warnings("6.1.0-28-amd64", 1 << 30, &[huge, cure]), "prefaulting");
        }
    }
}
