//! Receives a file from the host, so that an upload that is broken off loses nothing.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use thawbox_guest_protocol::files::Message;
use thawbox_protocol::lock;
use thawbox_protocol::message::{self, CHUNK};

use super::paths::open_regular;
use super::{folders, labels};
use crate::connection::Connection;
use crate::failure::{Context, invalid};
use crate::sys::files::close;

/// Up to here a file waits in memory, which comes out of the agent's small reserve.
pub const SMALL: usize = 2 * CHUNK;
const MODE: u32 = 0o644;

/// The devices and inodes of the new files whose content is still arriving.
static UNFINISHED: Mutex<Vec<(u64, u64)>> = Mutex::new(Vec::new());

pub fn receive(connection: &mut Connection, path: &Path, labels: &[(String, String)]) -> io::Result<()> {
    labels::check(labels)?;
    let mut upload = Upload { connection, held: Vec::new(), is_complete: false };
    upload.fill()?;
    match open(path)? {
        (file, Some(created)) => fill_new(file, &created, upload, labels),
        (file, None) if upload.is_complete => {
            replace(path, file, &upload.held[..], upload.held.len() as u64, labels)
        }
        (file, None) => {
            let mut spool = spool(path).cannot("create a temporary file")?;
            upload.write_to(&mut spool)?;
            let length = spool.stream_position()?;
            spool.rewind()?;
            replace(path, file, spool, length, labels)
        }
    }
}

/// The content, as it arrives.
struct Upload<'a> {
    connection: &'a mut Connection,
    held: Vec<u8>,
    /// Whether `held` is all that is left.
    is_complete: bool,
}

impl Upload<'_> {
    fn fill(&mut self) -> io::Result<()> {
        while !self.is_complete && self.held.len() <= SMALL {
            match message::decode(&self.connection.receive()?)? {
                Message::Data(length) if length as usize <= CHUNK => {
                    let start = self.held.len();
                    self.held.resize(start + length as usize, 0);
                    self.connection.read_exact(&mut self.held[start..])?;
                }
                Message::End => self.is_complete = true,
                _ => return Err(invalid("the host has sent something other than the file")),
            }
        }
        Ok(())
    }

    fn write_to(mut self, file: &mut File) -> io::Result<()> {
        loop {
            file.write_all(&self.held)?;
            if self.is_complete {
                return Ok(());
            }
            self.held.clear();
            self.fill()?;
        }
    }
}

/// Opens the file without changing it, or creates it and says where.
fn open(path: &Path) -> io::Result<(File, Option<PathBuf>)> {
    let create = || OpenOptions::new().write(true).create_new(true).mode(MODE).open(path);
    let created = match create() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            folders::create_parents(path).and_then(|()| create())
        }
        created => created,
    };
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => return Ok((created?, Some(path.to_owned()))),
    }
    match open_regular(path, OpenOptions::new().write(true)) {
        // A dangling link says where to create the file.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let (file, _) = open_regular(path, OpenOptions::new().write(true).create(true).mode(MODE))?;
            Ok((file, Some(fs::canonicalize(path)?)))
        }
        opened => Ok((opened?.0, None)),
    }
}

fn fill_new(mut file: File, path: &Path, upload: Upload, labels: &[(String, String)]) -> io::Result<()> {
    // A folder's default ACL may have narrowed the mode, and some file systems have no modes.
    let _ = file.set_permissions(Permissions::from_mode(MODE));
    let identity = identity(&file)?;
    lock(&UNFINISHED).push(identity);
    let filled = labels::replace(&file, labels).and_then(|()| upload.write_to(&mut file));
    lock(&UNFINISHED).retain(|other| *other != identity);
    if let Err(error) = filled {
        // This comes before the close, at which an S3 mount would upload the part.
        remove_if_same(path, &file);
        return Err(error);
    }
    close(file)
}

/// Another file may have taken the name during the upload.
fn remove_if_same(path: &Path, file: &File) {
    if let (Ok(named), Ok(ours)) = (rustix::fs::lstat(path), rustix::fs::fstat(file))
        && (named.st_dev, named.st_ino) == (ours.st_dev, ours.st_ino)
    {
        let _ = fs::remove_file(path);
    }
}

/// A file without a name, on the guest's disk if possible.
fn spool(path: &Path) -> io::Result<File> {
    let within = |folder: &Path| {
        OpenOptions::new().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder)
    };
    within(Path::new("/tmp")).or_else(|error| path.parent().map_or(Err(error), within))
}

fn identity(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|file| (file.dev(), file.ino()))
}

/// A file that a stalled upload has created is left to that, which may still write to it or remove it.
fn replace(
    path: &Path,
    mut file: File,
    content: impl Read,
    length: u64,
    labels: &[(String, String)],
) -> io::Result<()> {
    let identity = identity(&file)?;
    if lock(&UNFINISHED).contains(&identity) {
        fs::remove_file(fs::canonicalize(path)?)?;
        file = open(path)?.0;
    }
    overwrite(file, content, length, labels)
}

/// Writes in place, which keeps the inode with its mode, its links and its watchers.
fn overwrite(
    mut file: File,
    mut content: impl Read,
    length: u64,
    labels: &[(String, String)],
) -> io::Result<()> {
    let old_length = file.metadata()?.len();
    let prepared = reserve(&file, length).and_then(|is_reserved| {
        labels::replace(&file, labels)?;
        Ok(is_reserved)
    });
    if prepared.is_err() && file.metadata()?.len() > old_length {
        file.set_len(old_length)?;
    }
    let is_reserved = prepared?;
    if !is_reserved {
        // An S3 mount then has no need to download the old content.
        file.set_len(0)?;
    }
    io::copy(&mut content, &mut file)?;
    if is_reserved && old_length > length {
        file.set_len(length)?;
    }
    close(file)
}

/// Finds out that there is no room while the old content is still whole, if the file system can tell.
fn reserve(file: &File, length: u64) -> io::Result<bool> {
    match (length > 0).then(|| fallocate(file, FallocateFlags::empty(), 0, length)) {
        Some(Ok(())) => Ok(true),
        None | Some(Err(Errno::NOTSUP | Errno::NOSYS | Errno::NODEV)) => Ok(false),
        Some(Err(error)) => Err(error.into()),
    }
}
