//! The monitor is what a hostile guest attacks first, so it stays small, and apart from the supervisor.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const MAX_LINES: usize = 13_000;
/// The folders of the workspace's crates that the monitor links.
const OWN_CRATES: [&str; 6] =
    ["protocol", "snapshot", "snapshot/pager", "snapshot/store", "vmm", "vmm/virtiofs"];
/// The other crates that it links, directly or not. Read a new one before adding it.
const THIRD_PARTY_CRATES: &str = "arrayvec bitflags blake3 cfg-if cobs constant_time_eq cpufeatures enumflags2 \
    event-manager fastrand getrandom kvm-bindings kvm-ioctls landlock libc linux-loader linux-raw-sys log nix \
    once_cell postcard rustix seccompiler serde serde_bytes serde_core tempfile thiserror userfaultfd \
    userfaultfd-sys virtio-bindings virtio-queue vm-memory vm-superio vmm-sys-util xxhash-rust zerocopy";
/// Modules with these names are compiled only for tests and fuzzers.
const TEST_MODULES: [&str; 4] = ["driver", "fixtures", "fuzz", "tests"];

/// A line of `cargo tree`.
struct Package {
    is_root: bool,
    name: String,
    /// Where it is in the workspace, if it is there.
    folder: Option<PathBuf>,
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn cargo_tree(arguments: &str) -> Vec<Package> {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(workspace()).args(["tree", "--frozen", "--no-dedupe", "--prefix", "depth"]);
    let output = command.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // Such as `1thawbox-store v0.1.0 (/checkout/snapshot/store)`.
    let parse = |line: &str| {
        let (name, rest) = line.trim_start_matches(char::is_numeric).split_once(' ').unwrap();
        let path =
            rest.strip_suffix(')').and_then(|rest| rest.split_once(" (")).map(|(_, path)| Path::new(path));
        let folder = path.and_then(|path| path.strip_prefix(workspace()).ok()).map(PathBuf::from);
        Package { is_root: line.starts_with('0'), name: name.into(), folder }
    };
    String::from_utf8(output.stdout).unwrap().lines().filter(|line| !line.is_empty()).map(parse).collect()
}

/// Lines of Rust in a file or a folder, with comments and blank lines, and without tests.
fn count_lines(path: &Path) -> usize {
    if TEST_MODULES.iter().any(|name| path.file_stem().unwrap() == *name) {
        return 0;
    }
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| count_lines(&entry.unwrap().path())).sum();
    }
    fs::read_to_string(path).unwrap().lines().take_while(|line| !line.ends_with("mod tests {")).count()
}

#[test]
fn the_monitor_links_only_the_listed_crates() {
    let packages = cargo_tree("--package thawbox-vmm --edges normal,no-proc-macro");
    let own: BTreeSet<_> = packages.iter().filter_map(|package| package.folder.as_deref()).collect();
    assert_eq!(own, OWN_CRATES.map(Path::new).into());
    let others = packages.iter().filter(|package| package.folder.is_none());
    let others: BTreeSet<_> = others.map(|package| package.name.as_str()).collect();
    assert!(
        !others.contains("tokio") && !others.contains("rustls"),
        "the monitor must have no runtime and no TLS"
    );
    let listed = THIRD_PARTY_CRATES.split(' ').collect();
    let differences: Vec<_> = others.symmetric_difference(&listed).collect();
    assert!(differences.is_empty(), "{differences:?} must be added to the list, or removed from it");
}

#[test]
fn only_tests_depend_on_the_crates_in_the_tests_folder() {
    let is_test =
        |package: &Package| package.folder.as_ref().is_some_and(|folder| folder.starts_with("tests"));
    let packages = cargo_tree("--workspace --edges normal,build --depth 1");
    assert!(packages.iter().any(is_test), "the output of cargo tree was not understood");
    for tree in packages.chunk_by(|_, next| !next.is_root).filter(|tree| !is_test(&tree[0])) {
        for dependency in tree {
            assert!(!is_test(dependency), "{} depends on {}", tree[0].name, dependency.name);
        }
    }
}

#[test]
fn the_monitor_stays_under_its_limit_on_lines() {
    let lines: usize =
        OWN_CRATES.iter().map(|folder| count_lines(&workspace().join(folder).join("src"))).sum();
    println!("the monitor has {lines} lines");
    assert!(lines < MAX_LINES, "the monitor has {lines} lines");
}
