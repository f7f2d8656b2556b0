//! The mounts of one step, which leave nothing on the disk once they are undone.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use thawbox_copy::Owner;
use thawbox_guest_protocol::agent::BUILD_STAGING;

use crate::failure::Context;

const AGENTS_FOLDER: &str = "/run/thawbox";
/// It is in memory.
const STATE: &str = "/run/thawbox/build";
/// What there is to undo: each entry is one of the two letters below, a path and a NUL.
const JOURNAL: &str = "/run/thawbox/build/journal";
const CREATED: u8 = b'c';
const MOUNTED: u8 = b'm';

/// Puts `/run` on the disk, as it is in a container, so that what a step makes there lasts.
pub fn uncover_run() -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE;
    let own = mount::open_tree(CWD, AGENTS_FOLDER, flags).cannot("take the agent's folder out of /run")?;
    mount::unmount("/run", UnmountFlags::DETACH).cannot("unmount /run")?;
    fs::create_dir_all(AGENTS_FOLDER)?;
    if fs::create_dir("/run/lock").is_ok() {
        fs::set_permissions("/run/lock", Permissions::from_mode(0o1777))?;
    }
    mount::move_mount(own, "", CWD, AGENTS_FOLDER, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .cannot("put the agent's folder back")
}

pub fn bind(source: &Path, target: &Path, is_writable: bool) -> io::Result<()> {
    create_mount_point(target, source.is_dir())?;
    mount::mount_bind(source, target).cannot(format_args!("mount on {}", target.display()))?;
    note(MOUNTED, target)?;
    if !is_writable {
        mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

pub fn tmpfs(target: &Path) -> io::Result<()> {
    create_mount_point(target, true)?;
    mount::mount("tmpfs", target, "tmpfs", MountFlags::NODEV, c"mode=1777")
        .cannot(format_args!("mount on {}", target.display()))?;
    note(MOUNTED, target)
}

/// Mounts a file that is never on the disk.
pub fn file_in_memory(
    mut content: impl Read,
    target: &Path,
    owner: Option<Owner>,
    mode: u32,
) -> io::Result<()> {
    fs::create_dir_all(STATE)?;
    let source = Path::new(STATE).join(std::process::id().to_string());
    let mut file = File::create(&source)?;
    fchown(&file, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
    file.set_permissions(Permissions::from_mode(mode))?;
    io::copy(&mut content, &mut file)?;
    drop(file);
    bind(&source, target, false)
}

pub fn undo_all() -> io::Result<()> {
    let journal = fs::read(JOURNAL).unwrap_or_default();
    for (action, path) in journal.rsplit(|byte| *byte == 0).filter_map(<[u8]>::split_first) {
        let path = Path::new(OsStr::from_bytes(path));
        // The step may have unmounted it, or put files of its own in a folder that was made for a mount.
        let _ = match *action {
            MOUNTED => mount::unmount(path, UnmountFlags::DETACH).map_err(io::Error::from),
            _ if path.is_dir() => fs::remove_dir(path),
            _ => fs::remove_file(path),
        };
    }
    for folder in [STATE, BUILD_STAGING].into_iter().filter(|folder| Path::new(folder).exists()) {
        fs::remove_dir_all(folder).cannot(format_args!("remove {folder}"))?;
    }
    Ok(())
}

fn create_mount_point(target: &Path, is_folder: bool) -> io::Result<()> {
    let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
    for path in missing.into_iter().rev() {
        let created =
            if is_folder || path != target { fs::create_dir(path) } else { File::create(path).map(drop) };
        created.cannot(format_args!("create {}", path.display()))?;
        note(CREATED, path)?;
    }
    Ok(())
}

fn note(action: u8, path: &Path) -> io::Result<()> {
    fs::create_dir_all(STATE)?;
    let entry = [&[action], path.as_os_str().as_bytes(), &[0]].concat();
    File::options().create(true).append(true).open(JOURNAL)?.write_all(&entry)
}
