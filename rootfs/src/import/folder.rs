//! Reads a folder of the host into an image.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use thawbox_store::IoContext;

use super::builder::ImageBuilder;
use crate::erofs::{self, Writer};
use crate::tree::{Attributes, Content, Device, Node, Time};
use crate::{Error, Problem};

/// Linux's limit on one attribute's value, and on the list of a file's attributes.
const XATTR_BYTES: usize = 64 << 10;

/// Adds all that is under `root`, except what is in other file systems or in `store`, where the image grows.
pub fn add(root: &Path, store: &Path, builder: &mut ImageBuilder) -> Result<(), Error> {
    let root = root.canonicalize().io_context("locate", root)?;
    let store = store.canonicalize().io_context("locate", store)?;
    let file_system = root.metadata().io_context("inspect", &root)?.dev();
    let mut first_names = HashMap::<_, Vec<u8>>::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        let path = root.join(&relative);
        let name = relative.as_os_str().as_bytes();
        let refuse = |problem| Error::Member { path: relative.to_string_lossy().into_owned(), problem };
        let metadata = path.symlink_metadata().io_context("inspect", &path)?;
        let inode = (metadata.dev(), metadata.ino());
        if let Some(first) = first_names.get(&inode) {
            builder.budget.add_entry(0, name.len())?;
            builder.tree.hard_link(name, first).map_err(refuse)?;
            continue;
        }
        let attributes = attributes(&path, &metadata)?;
        if !erofs::xattrs_fit(&attributes) {
            return Err(refuse(Problem::XattrsTooLarge));
        }
        let xattr_bytes: usize = attributes.xattrs.iter().map(|(key, value)| key.len() + value.len()).sum();
        builder.budget.add_entry(metadata.len(), name.len() + xattr_bytes)?;
        let Some(content) = content(&path, &metadata, &mut builder.writer)? else { continue };
        builder.tree.insert(name, Node { attributes, content }).map_err(refuse)?;

        if metadata.is_dir() && metadata.dev() == file_system && path != store {
            let names = sorted_names(&path).io_context("list", &path)?;
            pending.extend(names.into_iter().rev().map(|name| relative.join(name)));
        } else if !metadata.is_dir() && metadata.nlink() > 1 {
            first_names.insert(inode, name.to_vec());
        }
    }
    Ok(())
}

fn sorted_names(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Nothing for a socket, which means nothing without its listener.
fn content(path: &Path, metadata: &Metadata, writer: &mut Writer) -> Result<Option<Content>, Error> {
    let device =
        Device { major: rustix::fs::major(metadata.rdev()), minor: rustix::fs::minor(metadata.rdev()) };
    Ok(Some(match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => {
            // Something else may have taken the file's place since it was inspected.
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty()).io_context("open", path)?);
            let (first_block, bytes) = match writer.add_data(file.take(metadata.len())) {
                Err(Error::Archive(cause)) => Err(cause).io_context("read", path)?,
                added => added?,
            };
            Content::File { first_block, bytes }
        }
        FileType::Directory => Content::Folder(BTreeMap::new()),
        FileType::Symlink => {
            Content::Symlink(path.read_link().io_context("read", path)?.into_os_string().into_vec())
        }
        FileType::CharacterDevice => Content::CharacterDevice(device),
        FileType::BlockDevice => Content::BlockDevice(device),
        FileType::Fifo => Content::Fifo,
        FileType::Socket | FileType::Unknown => return Ok(None),
    }))
}

fn attributes(path: &Path, metadata: &Metadata) -> Result<Attributes, Error> {
    Ok(Attributes {
        permissions: (metadata.mode() & 0o7777) as u16,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified: Time { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 },
        xattrs: xattrs(path).io_context("read the attributes of", path)?,
    })
}

fn xattrs(path: &Path) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Errno> {
    let mut buffer = [0; XATTR_BYTES];
    let names = match rustix::fs::llistxattr(path, &mut buffer) {
        Err(Errno::NOTSUP) => Vec::new(),
        length => buffer[..length?].to_vec(),
    };
    // An SELinux label belongs to the host's policy.
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && name != b"security.selinux");
    names
        .map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut buffer)?;
            Ok((name.to_vec(), buffer[..length].to_vec()))
        })
        .collect()
}
