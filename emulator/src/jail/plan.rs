//! The mounts that show the union of some grants, and nothing more.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, fstat};
use rustix::io::Errno;

use super::mounts::locate;
use crate::grant::{Access, Grant};

/// Trees of mounts, by the path of the outermost. No tree is inside another, and in each, outer mounts come first.
pub(super) type Plan = BTreeMap<PathBuf, Vec<Mount>>;

/// A place where access differs from that of the folder around it. One without access masks what is there.
pub(super) struct Mount {
    pub path: PathBuf,
    pub access: Access,
    pub is_folder: bool,
    /// The device and the inode, which tell when the name has been given to another file.
    identity: (u64, u64),
    /// Keeps the inode's number from being reused.
    _file: OwnedFd,
}

impl PartialEq for Mount {
    fn eq(&self, other: &Self) -> bool {
        (&self.path, self.access, self.identity) == (&other.path, other.access, other.identity)
    }
}

/// Looks at the real files as they are now. A path that is missing, or leads through a link, gets no mount.
pub(super) fn plan<'a>(grants: impl IntoIterator<Item = &'a Grant>) -> io::Result<Plan> {
    let mut grants_at = BTreeMap::<&Path, Vec<&Grant>>::new();
    let mut paths = BTreeSet::new();
    for grant in grants {
        grants_at.entry(grant.path()).or_default().push(grant);
        paths.insert(grant.path().to_owned());
        paths.extend(grant.protected());
    }

    let mut plan = Plan::new();
    // Paths sort by their components, so each comes after those above it and before its next sibling.
    for path in paths {
        let tree = plan.values_mut().next_back().filter(|tree| path.starts_with(&tree[0].path));
        let outer = tree.as_deref().and_then(|tree| tree.iter().rfind(|mount| path.starts_with(&mount.path)));
        let inherited = outer.map_or(Access::None, |mount| mount.access);
        let (stat, file) = match locate(CWD, &path).and_then(|file| Ok((fstat(&file)?, file))) {
            Ok(found) => found,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => continue,
            // Leaving it out grants nothing, and a broken file system must not hold up other sandboxes.
            Err(_) if inherited == Access::None => continue,
            Err(error) => return Err(error.into()),
        };
        let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
        let covering = path.ancestors().filter_map(|folder| grants_at.get(folder)).flatten();
        let access = covering.map(|grant| grant.access(&path, is_folder)).max().unwrap_or(Access::None);
        if access == inherited {
            continue;
        }
        let mount = Mount { path, access, is_folder, identity: (stat.st_dev, stat.st_ino), _file: file };
        match tree {
            Some(tree) => tree.push(mount),
            None => drop(plan.insert(mount.path.clone(), vec![mount])),
        }
    }
    Ok(plan)
}

/// The outermost paths under which two plans differ.
pub(super) fn differences(old: &Plan, new: &Plan) -> Vec<PathBuf> {
    let changed: BTreeSet<_> =
        old.keys().chain(new.keys()).filter(|top| old.get(*top) != new.get(*top)).collect();
    let mut outermost: Vec<PathBuf> = changed.into_iter().cloned().collect();
    outermost.dedup_by(|path, kept| path.starts_with(kept));
    outermost
}
