//! Puts the files of a stream in their place. It follows symbolic links, so it is for a guest and never for the host.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Entry, EntryType};

use crate::{Mode, cannot, invalid};

/// Whose a file is.
#[derive(Clone, Copy)]
pub struct Owner {
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
}

/// Where files go, and what is changed about them.
pub struct Destination<'a> {
    /// A folder, or else the name for a single file, if it does not end in `/`.
    pub path: &'a str,
    /// In the place of the files' own.
    pub owner: Option<Owner>,
    /// Applies to files and folders alike.
    pub mode: Option<Mode>,
}

/// Creates a folder and its parents, as far as they are missing, for `owner`.
pub fn create_folders(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|folder| !folder.is_dir()));
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)
            .and_then(|()| lchown(folder, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid)))
            .map_err(cannot("create the folder", folder))?;
    }
    Ok(())
}

impl Destination<'_> {
    /// Unpacks a tar archive, whose members' names all begin with the path `prefix`, without that. With the prefix
    /// `.`, the destination is a folder whatever the archive holds.
    pub fn unpack(&self, stream: impl Read, prefix: &Path) -> io::Result<()> {
        let destination = PathBuf::from_iter(Path::new(self.path).components());
        let is_folder = self.path.ends_with('/') || self.path.ends_with("/.") || destination.is_dir();
        let has_prefix = !prefix.as_os_str().is_empty();
        let prefix = plain(prefix)?;
        let place = |name: &Path| {
            let name = plain(name)?;
            let rest = name
                .strip_prefix(&prefix)
                .map_err(|_| invalid(format!("{name:?} is not under {prefix:?}")))?;
            Ok::<_, io::Error>(rest.to_owned())
        };
        let mut is_first = true;
        for entry in Archive::new(stream).entries()? {
            let mut entry = entry?;
            let kind = entry.header().entry_type();
            if kind == EntryType::XGlobalHeader {
                continue;
            }
            let name = entry.path()?.into_owned();
            let rest = place(&name)?;
            let is_top = rest.as_os_str().is_empty();
            let is_single = !kind.is_dir() && (is_top || (is_first && !has_prefix));
            is_first = false;
            let path = match name.file_name().filter(|_| is_single) {
                Some(name) if is_folder => destination.join(name),
                Some(_) => destination.clone(),
                None if is_top => {
                    create_folders(&destination, self.owner)?;
                    continue;
                }
                None => destination.join(rest),
            };
            create_folders(path.parent().unwrap_or(&path), self.owner)?;
            let first_name =
                entry.link_name()?.filter(|_| kind.is_hard_link()).map(|name| place(&name)).transpose()?;
            let first_name = first_name.map(|name| destination.join(name));
            self.write(&mut entry, &path, first_name).map_err(cannot("write", &path))?;
        }
        Ok(())
    }

    /// `first_name` is the file that a hard link leads to.
    fn write(
        &self,
        entry: &mut Entry<impl Read>,
        path: &Path,
        first_name: Option<PathBuf>,
    ) -> io::Result<()> {
        let header = entry.header().clone();
        let kind = header.entry_type();
        let existing = path.symlink_metadata().ok();
        let is_merged = kind.is_dir() && path.is_dir();
        if is_merged && path.is_symlink() {
            return Ok(());
        }
        if existing.is_some() && !is_merged {
            fs::remove_file(path)?;
        }
        if let Some(first_name) = first_name {
            return fs::hard_link(first_name, path);
        }
        match kind {
            EntryType::Directory if is_merged => {}
            EntryType::Directory => fs::create_dir(path)?,
            EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = File::create_new(path)?;
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                let modified =
                    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime().unwrap_or(0)));
                file.set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH))?;
            }
            _ => return Ok(()),
        }
        let own = Owner { uid: header.uid().unwrap_or(0) as u32, gid: header.gid().unwrap_or(0) as u32 };
        let Owner { uid, gid } = self.owner.unwrap_or(own);
        lchown(path, Some(uid), Some(gid))?;
        if kind.is_symlink() {
            return Ok(());
        }
        let bits = header.mode()? & 0o7777;
        let bits = self.mode.as_ref().map_or(bits, |mode| mode.apply(bits, kind.is_dir()));
        fs::set_permissions(path, Permissions::from_mode(bits))
    }
}

/// Without `/` and `.` in front.
fn plain(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|component| component == Component::ParentDir) {
        return Err(invalid(format!("{path:?} climbs out of its archive")));
    }
    Ok(path.components().filter(|component| matches!(component, Component::Normal(_))).collect())
}
