//! The files that QEMU serves to the confined host, which change while it runs.
//!
//! They are mounted at their real paths on a *skeleton*: a tmpfs of empty folders and files. So sandboxes whose
//! volumes overlap reach a file by one name, which their locks depend on.
//!
//! The broker has a second mount of the skeleton, with nothing mounted on it. A change is assembled in a staging
//! folder, and then swapped in by a rename through that mount, so QEMU never sees half of one. Removing a mount
//! point there unmounts what QEMU has on it, and cannot reach the user's files.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::mounts::{self, READ_ONLY, WRITABLE, create_mount_point, path_of, rebase};
use super::plan::{self, Mount, Plan};
use super::system;
use crate::grant::{Access, Grant};

/// The skeleton's folder that stands for the real machine's `/`.
const FILES: &str = "files";
const STAGING: &str = "staging";

pub(crate) struct Exports {
    /// QEMU's mount namespace.
    namespace: OwnedFd,
    /// The broker's mount of the skeleton.
    skeleton: OwnedFd,
    /// The staging folder on QEMU's mount of it, where an empty file system covers it.
    staging: OwnedFd,
    system: Vec<Grant>,
    mounted: Plan,
}

/// Trees of mounts that are to replace all that is at one path.
struct Change {
    path: PathBuf,
    trees: Plan,
    /// The name in [`STAGING`] under which they are assembled.
    draft: String,
}

impl Exports {
    /// Sets up a skeleton on `place`, which starts from `root`. The calling thread must be in `namespace`.
    pub(super) fn create(namespace: OwnedFd, root: &OwnedFd, place: &Path) -> io::Result<Self> {
        let shown = mounts::tmpfs()?;
        system::prepare_root(&path_of(&shown).join(FILES))?;
        fs::create_dir(path_of(&shown).join(STAGING))?;
        mounts::attach(&shown, root, place)?;
        let skeleton = mounts::bind_file(&shown, WRITABLE)?;
        let staging = mounts::locate(&shown, STAGING.as_ref())?;
        mounts::attach(mounts::tmpfs()?, &shown, STAGING)?;
        mounts::restrict(&shown, READ_ONLY)?;
        let system = system::paths().map(|path| Grant::read_only(&path)).collect();
        Ok(Self { namespace, skeleton, staging, system, mounted: Plan::new() })
    }

    /// Shows exactly `grants` and the system's programs. Returns the paths that stay as they were, with the causes.
    pub(crate) fn show<'a>(
        &mut self,
        grants: impl Iterator<Item = &'a Grant>,
    ) -> io::Result<Vec<(PathBuf, io::Error)>> {
        let grants: Vec<_> = grants.collect();
        let mut wanted = plan::plan(self.system.iter().chain(grants))?;
        let mut changes = Vec::new();
        let mut failures = Vec::new();
        for path in plan::differences(&self.mounted, &wanted) {
            let tops: Vec<_> = wanted.keys().filter(|top| top.starts_with(&path)).cloned().collect();
            let trees: Plan = tops.iter().filter_map(|top| wanted.remove_entry(top)).collect();
            if !trees.is_empty() {
                changes.push(Change { path, trees, draft: changes.len().to_string() });
            } else if let Err(cause) = self.withdraw(&path) {
                failures.push((path, cause));
            }
        }
        if changes.is_empty() {
            return Ok(failures);
        }

        // A start waits for this, so all the changes share one visit to each namespace.
        let drafts: Vec<_> =
            mounts::in_new_namespace(|| Ok(changes.iter().map(|change| self.draft(change)).collect()))?;
        let attach = |detached: Vec<(PathBuf, OwnedFd)>| {
            detached.into_iter().try_for_each(|(place, mount)| mounts::attach(mount, &self.staging, place))
        };
        let attached: Vec<_> = mounts::in_namespace(&self.namespace, || {
            drafts.into_iter().map(|draft| attach(draft?)).collect()
        })?;
        for (change, attached) in changes.into_iter().zip(attached) {
            let draft = self.draft_path(&change);
            match attached.and_then(|()| self.swap_in(&draft, &change.path)) {
                Ok(()) => {
                    self.mounted.retain(|top, _| !top.starts_with(&change.path));
                    self.mounted.extend(change.trees);
                }
                Err(cause) => failures.push((change.path, cause)),
            }
            remove(&draft)?;
        }
        Ok(failures)
    }

    fn withdraw(&mut self, path: &Path) -> io::Result<()> {
        let target = self.skeleton_path(path);
        remove(&target)?;
        self.mounted.remove(path);
        // The folders above it go too if they are empty. Those at the top stay, since `/dev` is one of them.
        // The first that is not empty fails, which ends the walk.
        let mut folders = target.ancestors().skip(1).take(path.iter().count().saturating_sub(3));
        let _ = folders.try_for_each(fs::remove_dir);
        Ok(())
    }

    /// Creates a change's mount points. Returns its mounts, detached, with their places in the staging folder.
    fn draft(&self, change: &Change) -> io::Result<Vec<(PathBuf, OwnedFd)>> {
        let draft = self.draft_path(change);
        remove(&draft)?;
        if change.path == Path::new("/") {
            system::prepare_root(&draft)?;
        }
        let mut detached = Vec::new();
        for (top, tree) in &change.trees {
            create_mount_point(&rebase(top, &change.path, &draft), tree[0].is_folder)?;
            for mount in tree {
                detached.push((rebase(&mount.path, &change.path, &change.draft), prepare(mount, tree)?));
            }
        }
        Ok(detached)
    }

    /// Whatever stood for `path` before is then at `draft`.
    fn swap_in(&self, draft: &Path, path: &Path) -> io::Result<()> {
        let target = self.skeleton_path(path);
        mounts::create_parents(&target)?;
        let flags = if target.exists() { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        Ok(renameat_with(CWD, draft, CWD, &target, flags)?)
    }

    fn skeleton_path(&self, real: &Path) -> PathBuf {
        rebase(real, "/", path_of(&self.skeleton).join(FILES))
    }

    fn draft_path(&self, change: &Change) -> PathBuf {
        path_of(&self.skeleton).join(STAGING).join(&change.draft)
    }
}

/// Makes one of the mounts of `tree`, detached.
fn prepare(mount: &Mount, tree: &[Mount]) -> io::Result<OwnedFd> {
    match mount.access {
        Access::Write => mounts::bind(&mount.path, WRITABLE),
        Access::Read => mounts::bind(&mount.path, READ_ONLY),
        Access::None if mount.is_folder => {
            let mask = mounts::tmpfs()?;
            // Another volume can lie inside a hidden folder.
            let inside = tree.iter().filter(|inner| inner.path.starts_with(&mount.path));
            for inner in inside {
                create_mount_point(&rebase(&inner.path, &mount.path, path_of(&mask)), inner.is_folder)?;
            }
            mounts::restrict(&mask, READ_ONLY).map(|()| mask)
        }
        // No device opens on such a mount.
        Access::None => mounts::bind("/dev/null".as_ref(), READ_ONLY),
    }
}

/// Removes whatever is at `path` in the skeleton.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
