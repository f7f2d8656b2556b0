//! A folder of immutable files, each named by its digest.
//!
//! Hashing an image on every start would cost more than the start. So a file that has been checked is
//! *sealed*: its modification time is set to a value derived from its digest. Any write breaks the seal, and
//! the next open checks the content in full.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, linkat};

use crate::draft::sync_parent;
use crate::{Digest, Draft, Error, IoContext, checked, create_private};

/// A folder of content-addressed files.
#[derive(Clone, Debug)]
pub struct Blobs {
    folder: PathBuf,
}

/// An open content-addressed file. It stays readable if its name is removed.
#[derive(Debug)]
pub struct Blob {
    /// What names it.
    pub digest: Digest,
    /// Where it was when it was opened.
    pub path: PathBuf,
    /// The file.
    pub file: File,
}

impl Blobs {
    /// The files in `folder`, which need not exist yet.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the file with this digest belongs.
    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.folder.join(digest.to_string())
    }

    /// Starts a file for [`Self::add`].
    pub fn draft(&self) -> Result<Draft, Error> {
        Draft::new(&self.folder)
    }

    /// Stores a file under the digest of its content.
    pub fn add(&self, draft: Draft) -> Result<Blob, Error> {
        let digest = digest_of(draft.file()).doing("read", draft.path())?;
        self.add_as(draft, digest)
    }

    /// Stores a file under a digest that the caller has computed.
    pub fn add_as(&self, draft: Draft, digest: Digest) -> Result<Blob, Error> {
        let path = self.path(&digest);
        // Executable, because some blobs are programs.
        draft.file().set_permissions(Permissions::from_mode(0o500)).doing("protect", &path)?;
        draft.file().set_modified(seal(&digest)).doing("seal", &path)?;
        draft.publish(&path)?;
        Ok(Blob { digest, file: File::open(&path).doing("open", &path)?, path })
    }

    /// Stores a copy of the file at `source`.
    pub fn add_copy(&self, source: &Path) -> Result<Blob, Error> {
        let draft = self.draft()?;
        io::copy(&mut File::open(source).doing("open", source)?, &mut draft.file()).doing("copy", source)?;
        self.add(draft)
    }

    /// Makes sure that this folder has `blob`, even if that has lost its name. It is linked where it can be.
    /// A copy is left unsealed, so that it is checked when it is opened.
    pub fn adopt(&self, blob: &Blob) -> Result<(), Error> {
        let path = self.path(&blob.digest);
        if fs::metadata(&path).and_then(|file| file.modified()).is_ok_and(|time| time == seal(&blob.digest)) {
            return Ok(());
        }
        create_private(&self.folder)?;
        let source = format!("/proc/self/fd/{}", blob.file.as_raw_fd());
        let link = || linkat(CWD, &source, CWD, &path, AtFlags::SYMLINK_FOLLOW);
        if checked::rename(&blob.digest, &blob.file, link).is_ok() {
            return sync_parent(&path);
        }
        let draft = self.draft()?;
        let mut original = File::open(&source).doing("open", &blob.path)?;
        io::copy(&mut original, &mut draft.file()).doing("copy", &blob.path)?;
        draft.file().set_permissions(Permissions::from_mode(0o500)).doing("protect", &path)?;
        draft.publish(&path).map(drop)
    }

    /// As [`Self::open`], for a file that will be mapped, so that nothing checks it as it is read. It is read
    /// through once after each boot of the host, and again whenever its inode has changed.
    pub fn open_for_mapping(&self, digest: &Digest) -> Result<Blob, Error> {
        let blob = self.open(digest)?;
        if !checked::is_checked(digest, &blob.file) {
            // Breaking the seal of a damaged file makes every other user of it notice too.
            check_content(&blob).inspect_err(|_| drop(blob.file.set_modified(SystemTime::now())))?;
            checked::set_checked(digest, &blob.file);
        }
        Ok(blob)
    }

    /// Opens a file that is named by the digest of its content.
    pub fn open(&self, digest: &Digest) -> Result<Blob, Error> {
        self.open_checked(digest, check_content)
    }

    /// Opens a file, and has `check` read it through if its seal is broken.
    pub fn open_checked<E: From<Error>>(
        &self,
        digest: &Digest,
        check: impl FnOnce(&Blob) -> Result<(), E>,
    ) -> Result<Blob, E> {
        let path = self.path(digest);
        let blob = Blob { digest: *digest, file: File::open(&path).doing("open", &path)?, path };
        let modified = blob.file.metadata().and_then(|metadata| metadata.modified());
        if modified.doing("inspect", &blob.path)? != seal(digest) {
            check(&blob)?;
            // On a read-only file system the check is simply repeated next time.
            let _ = blob.file.set_modified(seal(digest));
        }
        Ok(blob)
    }

    /// Removes every file for which `keep` is false, and abandoned drafts.
    pub fn retain(&self, keep: impl Fn(&Digest) -> bool) -> Result<(), Error> {
        Draft::sweep(&self.folder);
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let digest = entry.file_name().to_str().and_then(Digest::parse);
            let Some(digest) = digest.filter(|digest| !keep(digest)) else { continue };
            let remove = || fs::remove_file(entry.path()).doing("remove", entry.path());
            File::open(entry.path())
                .map_or_else(|_| remove(), |file| checked::rename(&digest, &file, remove))?;
        }
        Ok(())
    }
}

fn check_content(blob: &Blob) -> Result<(), Error> {
    let actual = digest_of(&blob.file).doing("read", &blob.path)?;
    if actual == blob.digest { Ok(()) } else { Err(Error::Damaged(blob.path.clone())) }
}

fn digest_of(mut file: &File) -> io::Result<Digest> {
    file.rewind()?;
    Digest::of_reader(file)
}

/// A whole even second between 1987 and 2004, which every file system can record.
fn seal(digest: &Digest) -> SystemTime {
    let [a, b, c, d, ..] = digest.0;
    let seconds = (1 << 29) | (u32::from_le_bytes([a, b, c, d]) & ((1 << 29) - 2));
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn stored(folder: &Path) -> (Blobs, Blob) {
        let blobs = Blobs::new(folder.to_owned());
        let mut draft = blobs.draft().unwrap();
        draft.write_all(b"content").unwrap();
        let blob = blobs.add(draft).unwrap();
        blob.file.set_permissions(Permissions::from_mode(0o600)).unwrap();
        (blobs, blob)
    }

    #[test]
    fn a_changed_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (blobs, blob) = stored(folder.path());
        assert_eq!(blob.digest, Digest::of(b"content"));
        fs::write(&blob.path, "cOntent").unwrap();
        assert!(matches!(blobs.open(&blob.digest), Err(Error::Damaged(_))));
    }

    #[test]
    fn a_faithful_copy_is_checked_once() {
        let folder = tempfile::tempdir().unwrap();
        let (blobs, blob) = stored(folder.path());
        fs::write(&blob.path, "content").unwrap();
        blobs.open(&blob.digest).unwrap();
        blobs.open_checked(&blob.digest, |blob| Err(Error::Damaged(blob.path.clone()))).unwrap();
    }
}
