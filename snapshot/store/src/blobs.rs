//! A folder of immutable files, each named by its digest.
//!
//! Hashing an image on every start would cost more than the start. So a file that has been checked is
//! *sealed*: its modification time is set to a value derived from its digest. Any write breaks the seal, and
//! the next open checks the content in full. A seal does not show that the disk has kept a file intact, so one that
//! will be mapped or built on is also *verified*: read through once after each boot of the host.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, linkat};

use crate::atomic_file::sync_parent;
use crate::{AtomicFile, Digest, Error, IoContext, create_private, verified};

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

/// Whether a new file must survive a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// It must.
    Synced,
    /// It need not, until [`Blob::sync`].
    Unsynced,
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
    pub fn new_file(&self) -> Result<AtomicFile, Error> {
        AtomicFile::new(&self.folder)
    }

    /// Stores a file under the digest of its content.
    pub fn add(&self, pending: AtomicFile) -> Result<Blob, Error> {
        let digest = digest_of(pending.file()).io_context("read", pending.path())?;
        self.add_as(pending, digest)
    }

    /// Stores a file under a digest that the caller has computed.
    pub fn add_as(&self, pending: AtomicFile, digest: Digest) -> Result<Blob, Error> {
        self.add_with(pending, digest, AtomicFile::publish)
    }

    /// Stores a file that the caller has hashed while it wrote it, so that it counts as verified.
    pub fn add_verified(&self, pending: AtomicFile, digest: Digest, sync: Durability) -> Result<Blob, Error> {
        let publish =
            if sync == Durability::Synced { AtomicFile::publish } else { AtomicFile::publish_unsynced };
        self.add_with(pending, digest, publish).inspect(|blob| verified::set_verified(&digest, &blob.file))
    }

    fn add_with(
        &self,
        pending: AtomicFile,
        digest: Digest,
        publish: fn(AtomicFile, &Path) -> Result<File, Error>,
    ) -> Result<Blob, Error> {
        let path = self.path(&digest);
        // Executable, because some blobs are programs.
        pending.file().set_permissions(Permissions::from_mode(0o500)).io_context("protect", &path)?;
        pending.file().set_modified(seal(&digest)).io_context("seal", &path)?;
        publish(pending, &path)?;
        Ok(Blob { digest, file: File::open(&path).io_context("open", &path)?, path })
    }

    /// Stores a copy of the file at `source`.
    pub fn add_copy(&self, source: &Path) -> Result<Blob, Error> {
        let pending = self.new_file()?;
        io::copy(&mut File::open(source).io_context("open", source)?, &mut pending.file())
            .io_context("copy", source)?;
        self.add(pending)
    }

    /// Returns this folder's verified copy of `blob`. One that is missing or damaged is made from `blob`, even if
    /// that has lost its name, and is a link where it can be. `check` reads a file through.
    pub fn adopt<E: From<Error>>(&self, blob: &Blob, check: fn(&Blob) -> Result<(), E>) -> Result<Blob, E> {
        let open_own = || self.open_verified(&blob.digest, check);
        if let Ok(own) = open_own() {
            return Ok(own);
        }
        // Other threads may share the offset of `blob.file`.
        let source = format!("/proc/self/fd/{}", blob.file.as_raw_fd());
        let open_source = || File::open(&source).io_context("open", &blob.path);
        Blob { digest: blob.digest, path: blob.path.clone(), file: open_source()? }.verify_once(check)?;

        create_private(&self.folder)?;
        let path = self.path(&blob.digest);
        let link = || linkat(CWD, &source, CWD, &path, AtFlags::SYMLINK_FOLLOW);
        if verified::keep_verified(&blob.digest, &blob.file, link).is_ok() {
            sync_parent(&path)?;
        } else {
            let pending = self.new_file()?;
            io::copy(&mut open_source()?, &mut pending.file()).io_context("write", &path)?;
            self.add_as(pending, blob.digest)?;
        }
        open_own()
    }

    /// As [`Self::open_verified`], for a file that is named by the digest of its content. Nothing checks a
    /// mapped file as it is read.
    pub fn open_for_mapping(&self, digest: &Digest) -> Result<Blob, Error> {
        self.open_verified(digest, Blob::check_content)
    }

    /// Opens a file, and has `check` read it through once after each boot of the host, and again whenever its
    /// inode has changed.
    pub fn open_verified<E: From<Error>>(
        &self,
        digest: &Digest,
        check: fn(&Blob) -> Result<(), E>,
    ) -> Result<Blob, E> {
        let blob = self.open_unchecked(digest)?;
        blob.verify_once(check).map(|()| blob)
    }

    /// Opens a file that is named by the digest of its content.
    pub fn open(&self, digest: &Digest) -> Result<Blob, Error> {
        self.open_checked(digest, Blob::check_content)
    }

    /// Opens a file, and has `check` read it through if its seal is broken.
    pub fn open_checked<E: From<Error>>(
        &self,
        digest: &Digest,
        check: impl FnOnce(&Blob) -> Result<(), E>,
    ) -> Result<Blob, E> {
        let blob = self.open_unchecked(digest)?;
        if !blob.is_sealed() {
            check(&blob)?;
            blob.seal();
        }
        Ok(blob)
    }

    fn open_unchecked(&self, digest: &Digest) -> Result<Blob, Error> {
        let path = self.path(digest);
        Ok(Blob { digest: *digest, file: File::open(&path).io_context("open", &path)?, path })
    }

    /// Removes every file for which `keep` is false, and abandoned temporary files.
    pub fn retain(&self, keep: impl Fn(&Digest) -> bool) -> Result<(), Error> {
        AtomicFile::sweep(&self.folder);
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let digest = entry.file_name().to_str().and_then(Digest::parse);
            let Some(digest) = digest.filter(|digest| !keep(digest)) else { continue };
            let remove = || fs::remove_file(entry.path()).io_context("remove", entry.path());
            File::open(entry.path())
                .map_or_else(|_| remove(), |file| verified::keep_verified(&digest, &file, remove))?;
        }
        Ok(())
    }
}

impl Blob {
    /// Reads it through, and fails unless it is named by the digest of its content.
    pub fn check_content(&self) -> Result<(), Error> {
        let actual = digest_of(&self.file).io_context("read", &self.path)?;
        if actual == self.digest { Ok(()) } else { Err(Error::Damaged(self.path.clone())) }
    }

    /// Has `check` read it through now. If it is damaged, every later user of it notices too.
    pub fn verify<E>(&self, check: fn(&Self) -> Result<(), E>) -> Result<(), E> {
        check(self).inspect_err(|_| self.break_seal())?;
        if !self.is_sealed() {
            self.seal();
        }
        verified::set_verified(&self.digest, &self.file);
        Ok(())
    }

    fn verify_once<E>(&self, check: fn(&Self) -> Result<(), E>) -> Result<(), E> {
        if verified::is_verified(&self.digest, &self.file) { Ok(()) } else { self.verify(check) }
    }

    /// Makes it and its name survive a power cut.
    pub fn sync(&self) -> Result<(), Error> {
        if let Err(cause) = self.file.sync_all() {
            // Linux reports a failed write once, and keeps the pages as if they were on the disk. So its next
            // user must read what is really there.
            let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
            self.break_seal();
            return Err(cause).io_context("sync", &self.path);
        }
        sync_parent(&self.path)
    }

    /// Makes whoever opens it next read it through.
    pub fn break_seal(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }

    fn is_sealed(&self) -> bool {
        self.file.metadata().and_then(|file| file.modified()).is_ok_and(|time| time == seal(&self.digest))
    }

    fn seal(&self) {
        // On a read-only file system the check is simply repeated next time.
        let _ = self.file.set_modified(seal(&self.digest));
    }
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
        let mut pending = blobs.new_file().unwrap();
        pending.write_all(b"content").unwrap();
        let blob = blobs.add(pending).unwrap();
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

    /// Cuts a file short, and leaves its seal intact.
    fn truncate(blob: &Blob) {
        fs::write(&blob.path, "cont").unwrap();
        blob.seal();
    }

    #[test]
    fn adopting_replaces_a_damaged_copy_and_never_spreads_damage() {
        let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let [(_, original), (blobs, copy)] = [0, 1].map(|index| stored(folders[index].path()));
        truncate(&copy);
        let adopted = blobs.adopt(&original, Blob::check_content).unwrap();
        assert_eq!(fs::read(&adopted.path).unwrap(), b"content");

        truncate(&original);
        adopted.break_seal();
        assert_eq!(fs::read(blobs.adopt(&original, Blob::check_content).unwrap().path).unwrap(), b"content");
        let empty = Blobs::new(folders[2].path().to_owned());
        let refusal = empty.adopt(&original, Blob::check_content);
        assert!(matches!(refusal, Err(Error::Damaged(path)) if path == original.path));
        assert!(!empty.path(&original.digest).exists() && !original.is_sealed());
    }
}
