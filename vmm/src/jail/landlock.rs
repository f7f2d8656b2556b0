//! Landlock: no path opens but those in the volumes, and no other process can be traced or signalled.

use std::os::fd::{AsFd, OwnedFd};
use std::{io, mem};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_virtiofs::open_root;

use super::cannot;
use crate::error::Error;

/// The newest that these rules have been checked against. An older kernel enforces what it knows.
const KNOWN: ABI = ABI::V6;
const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A volume, and its folder.
pub(super) struct Folder<'a> {
    pub volume: &'a VolumeSpec,
    pub root: OwnedFd,
}

pub(super) fn open(volumes: &[VolumeSpec]) -> Result<Vec<Folder<'_>>, Error> {
    volumes.iter().map(Folder::open).collect()
}

impl<'a> Folder<'a> {
    fn open(volume: &'a VolumeSpec) -> Result<Self, Error> {
        let path = volume.folder.as_ref();
        let root = open_root(path)
            .map_err(|cause| thawbox_virtiofs::Error::OpenVolume(path.into(), cause.into()))?;
        Ok(Self { volume, root })
    }

    /// The file if only that is shared, and otherwise the folder.
    fn subject(&self) -> &[u8] {
        self.volume.file.as_ref().map_or(b".", |name| name)
    }

    /// Its user and its group.
    pub fn owner(&self) -> io::Result<(u32, u32)> {
        let stat = fs::statat(&self.root, self.subject(), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok((stat.st_uid, stat.st_gid))
    }

    fn rights(&self) -> BitFlags<AccessFs> {
        let content = make_bitflags!(AccessFs::{WriteFile | Truncate});
        let names = make_bitflags!(AccessFs::{MakeDir | MakeFifo | MakeReg | MakeSock | MakeSym | RemoveDir | RemoveFile | Refer});
        match (self.volume.file.is_some(), self.volume.writable) {
            (true, false) => AccessFs::ReadFile.into(),
            (true, true) => content | AccessFs::ReadFile,
            (false, false) => AccessFs::ReadFile | AccessFs::ReadDir,
            (false, true) => AccessFs::ReadFile | AccessFs::ReadDir | content | names,
        }
    }
}

/// The position of a volume that this thread lacks the permissions to use, although its owner has them.
pub(super) fn first_unusable(folders: &[Folder]) -> Option<usize> {
    folders.iter().position(|folder| {
        let mode =
            fs::statat(&folder.root, folder.subject(), AtFlags::SYMLINK_NOFOLLOW).map(|stat| stat.st_mode);
        let writes =
            folder.volume.writable && mode.is_ok_and(|mode| Mode::from_raw_mode(mode).contains(Mode::WUSR));
        let access = if writes { fs::Access::READ_OK | fs::Access::WRITE_OK } else { fs::Access::READ_OK };
        fs::accessat(&folder.root, folder.subject(), access, AtFlags::EACCESS)
            == Err(rustix::io::Errno::ACCESS)
    })
}

/// The rule for a single file covers its folder, so that it still holds when the host replaces the file,
/// unless its volume `is_pinned`.
pub(super) fn restrict(folders: &[Folder], is_pinned: impl Fn(&VolumeSpec) -> bool) -> io::Result<()> {
    let mut rules = Vec::new();
    for folder in folders {
        let subject = if is_pinned(folder.volume) { folder.subject() } else { b"." };
        let file =
            fs::openat(&folder.root, subject, PATH_ONLY, Mode::empty()).map_err(cannot("open a volume"))?;
        rules.push((file, folder.rights()));
    }
    if !folders.is_empty() {
        // A save asks there which locks are held.
        let fdinfo = fs::open("/proc/self/fdinfo", PATH_ONLY, Mode::empty()).map_err(cannot("open /proc"))?;
        rules.push((fdinfo, AccessFs::ReadFile.into()));
    }
    let status = enforce(&rules).map_err(io::Error::other)?;
    // A rule is about an inode, and procfs and 9p make a new one for a name that nobody holds.
    mem::forget(rules);
    match status {
        RulesetStatus::NotEnforced => {
            Err(io::Error::other("the kernel must be Linux 5.19 or later, with landlock in its lsm= list"))
        }
        _ => Ok(()),
    }
}

fn enforce(rules: &[(OwnedFd, BitFlags<AccessFs>)]) -> Result<RulesetStatus, RulesetError> {
    // The first version of Landlock would refuse every move between two folders.
    let ruleset =
        Ruleset::default().set_compatibility(CompatLevel::SoftRequirement).handle_access(AccessFs::Refer)?;
    let ruleset =
        ruleset.set_compatibility(CompatLevel::BestEffort).handle_access(AccessFs::from_all(KNOWN))?;
    let mut ruleset =
        ruleset.handle_access(AccessNet::from_all(KNOWN))?.scope(Scope::from_all(KNOWN))?.create()?;
    for (file, rights) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(file.as_fd(), *rights))?;
    }
    Ok(ruleset.restrict_self()?.ruleset)
}
