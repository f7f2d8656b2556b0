//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tempfile::NamedTempFile;

use crate::{Error, IoContext, create_private};

const PREFIX: &str = ".draft-";

/// A file being written. Dropping it removes it, and so does the next one in its folder if its writer dies.
pub struct AtomicFile(NamedTempFile);

impl AtomicFile {
    /// Starts a file in `folder`, which is created if need be.
    pub fn new(folder: &Path) -> Result<Self, Error> {
        create_private(folder)?;
        Self::sweep(folder);
        loop {
            let file =
                NamedTempFile::with_prefix_in(PREFIX, folder).io_context("create a file in", folder)?;
            file.as_file().lock().io_context("lock", file.path())?;
            // Another process's sweep can take the file before it is locked.
            if file.as_file().metadata().io_context("inspect", file.path())?.nlink() > 0 {
                return Ok(Self(file));
            }
        }
    }

    /// Removes the temporary files in `folder` whose writers have died.
    pub fn sweep(folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && let Ok(file) = File::open(entry.path())
                && file.try_lock().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Replaces the file at `path` with `content`, durably.
    pub fn write_whole(path: &Path, content: &[u8]) -> Result<(), Error> {
        let mut pending = Self::new(path.parent().unwrap_or(Path::new(".")))?;
        pending.write_all(content).io_context("write", path)?;
        pending.publish(path).map(drop)
    }

    /// The open file.
    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Where the file is for now.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Gives the file its name, replacing any file there. When this returns, both survive a power cut.
    pub fn publish(self, path: &Path) -> Result<File, Error> {
        self.file().sync_all().io_context("write", path)?;
        let file = self.0.persist(path).io_context("create", path)?;
        file.unlock().io_context("unlock", path)?;
        sync_parent(path)?;
        Ok(file)
    }

    /// Gives the file its name with no sync, so a power cut can damage it. If the name is taken, the file there
    /// may be one that must survive, and this does what [`Self::publish`] does.
    pub fn publish_unsynced(self, path: &Path) -> Result<File, Error> {
        match self.0.persist_noclobber(path) {
            Ok(file) => file.unlock().io_context("unlock", path).map(|()| file),
            Err(refusal) => Self(refusal.file).publish(path),
        }
    }

    /// Gives it a name that nothing has yet, unsynced. It stays locked until the returned file is closed.
    pub fn publish_locked(self, path: &Path) -> Result<File, Error> {
        self.0.persist_noclobber(path).map_err(|refusal| refusal.error).io_context("create", path)
    }
}

pub(crate) fn sync_parent(path: &Path) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(Path::new("."));
    File::open(folder).and_then(|folder| folder.sync_all()).io_context("sync", folder)
}

impl Write for AtomicFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_file_clears_abandoned_ones_and_spares_live_ones() {
        let folder = tempfile::tempdir().unwrap();
        let live = AtomicFile::new(folder.path()).unwrap();
        let abandoned = folder.path().join(".draft-abandoned");
        fs::write(&abandoned, "half").unwrap();
        AtomicFile::new(folder.path()).unwrap();
        assert!(live.path().exists());
        assert!(!abandoned.exists());
    }
}
