//! A volume's files, as a client reaches them with no sandbox. Every call blocks.

use std::io::{self, ErrorKind};

use rustix::io::Errno;
use thawbox_store::AtomicFile;

use crate::time::UnixMillis;

pub const FILE_MODE: u32 = 0o644;
pub const FOLDER_MODE: u32 = 0o755;
/// The most that one read of a file returns.
pub const CHUNK: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Folder,
    Link,
    Other,
}

pub struct Entry {
    pub kind: Kind,
    pub size: u64,
    pub mode: u32,
    /// Of the last access, modification and change.
    pub times: [UnixMillis; 3],
    /// Of a link.
    pub target: Option<String>,
}

/// An open file.
pub struct Content {
    pub size: u64,
    /// Returns exactly so many bytes from an offset.
    pub read: Box<dyn Fn(u64, u64) -> io::Result<Vec<u8>> + Send + Sync>,
}

/// A path is relative, and has no empty name, `.` or `..`. The empty one is the volume itself.
pub trait Files: Send + Sync {
    /// Of a link, it describes the link.
    fn stat(&self, path: &str) -> io::Result<Entry>;

    /// Shows `visit` each name in a folder, with its entry.
    fn list(&self, path: &str, visit: &mut dyn FnMut(&str, Entry) -> io::Result<()>) -> io::Result<()>;

    fn open(&self, path: &str) -> io::Result<Content>;

    /// Puts `content` at `path` as a whole, or not at all. Without a `mode`, it keeps that of a file that it replaces.
    fn write(&self, path: &str, content: AtomicFile, mode: Option<u32>, may_replace: bool) -> io::Result<()>;

    fn create_folder(&self, path: &str, mode: u32) -> io::Result<()>;

    fn set_mode(&self, path: &str, mode: u32) -> io::Result<()>;

    /// With all that is in it. The empty path removes the volume itself, even if that is gone already.
    fn remove(&self, path: &str) -> io::Result<()>;
}

impl dyn Files {
    /// Creates the folders above `path` that are missing.
    pub fn create_parents(&self, path: &str) -> io::Result<()> {
        for (end, _) in path.match_indices('/') {
            let created = match self.stat(&path[..end]) {
                Ok(Entry { kind: Kind::File | Kind::Other, .. }) => Err(Errno::NOTDIR.into()),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.create_folder(&path[..end], FOLDER_MODE)
                }
                found => found.map(drop),
            };
            // Another request may have made it meanwhile.
            created.or_else(
                |error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) },
            )?;
        }
        Ok(())
    }

    /// Shows `visit` each path down to `depth` levels below a folder. It follows no link on the way down.
    pub fn walk(
        &self,
        path: &str,
        depth: u64,
        visit: &mut dyn FnMut(&str, &Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut pending = vec![(path.to_owned(), 1)];
        while let Some((folder, level)) = pending.pop() {
            let listed = self.list(&folder, &mut |name, entry| {
                let path = join(&folder, name);
                visit(&path, &entry)?;
                pending.extend((entry.kind == Kind::Folder && level < depth).then_some((path, level + 1)));
                Ok(())
            });
            match listed {
                Err(error) if level > 1 && error.kind() == ErrorKind::NotFound => {}
                listed => listed?,
            }
        }
        Ok(())
    }
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

/// A path's folder, and its last name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
