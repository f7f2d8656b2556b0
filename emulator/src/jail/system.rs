//! The system's programs and libraries, which QEMU and the monitors are linked with.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::mounts::{create_parents, rebase};

/// `/usr/local`, `/usr/src` and the rest of `/etc` are left out, since users keep their own files there.
const PATHS: [&str; 12] = [
    "/bin",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/sbin",
    "/usr/share",
];

/// Those that this system has, except for links.
pub(super) fn paths() -> impl Iterator<Item = PathBuf> {
    PATHS.into_iter().map(PathBuf::from).filter(|path| path.exists() && !path.is_symlink())
}

/// What a QEMU that is installed under another prefix than `/usr` needs besides.
pub(super) fn paths_of_qemu(program: &Path) -> Vec<PathBuf> {
    let Some(prefix) = program.ancestors().nth(2).filter(|prefix| *prefix != Path::new("/usr")) else {
        return Vec::new();
    };
    let parts = ["lib", "share/qemu"].into_iter().filter_map(|part| prefix.join(part).canonicalize().ok());
    parts.chain([program.to_owned()]).collect()
}

/// Gives a new root this system's links, such as `/bin`, and the mount points of the kernel's file systems.
pub(super) fn prepare_root(root: &Path) -> io::Result<()> {
    for folder in ["dev", "proc", "sys", "usr"] {
        fs::create_dir_all(root.join(folder))?;
    }
    for link in PATHS.into_iter().map(Path::new).filter(|path| path.is_symlink()) {
        let copy = rebase(link, "/", root);
        create_parents(&copy)?;
        symlink(link.read_link()?, copy)?;
    }
    Ok(())
}
