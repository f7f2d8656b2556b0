//! Puts the files that sources name on a stream.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::find::names_in;
use crate::{Choice, Chooser, Match, cannot};

/// How to pack.
pub struct PackOptions<'a> {
    /// What the matches' paths start from.
    pub root: &'a Path,
    /// Decides on each file in a folder.
    pub choose: Chooser<'a>,
    /// Otherwise all belongs to root.
    pub keeps_owners: bool,
}

struct Packer<'a, W: Write> {
    options: &'a PackOptions<'a>,
    archive: Builder<W>,
    summary: &'a mut dyn Write,
    /// The first name of each file that has several, by its device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

/// A file's content, which must keep the length that its header states.
struct Content<'a> {
    file: io::Take<File>,
    summary: &'a mut dyn Write,
}

impl PackOptions<'_> {
    /// Packs each file, and the content of each folder. Devices, FIFOs and sockets are left out.
    /// `summary` gets all that `output` does, except for owners and times.
    pub fn pack(&self, matches: &[Match], output: impl Write, summary: &mut dyn Write) -> io::Result<()> {
        let mut packer =
            Packer { options: self, archive: Builder::new(output), summary, linked: HashMap::new() };
        if !matches!(matches, [only] if !self.root.join(&only.path).is_dir()) {
            let mut header = Header::new_gnu();
            header.set_entry_type(EntryType::Directory);
            header.set_size(0);
            packer.archive.append_data(&mut header, ".", io::empty())?;
            writeln!(packer.summary, ".")?;
        }
        for Match { name, path } in matches {
            let file = self.root.join(path).symlink_metadata().map_err(cannot("read", path))?;
            if file.is_dir() {
                packer.add_content(path, Path::new(""))?;
            } else {
                packer.add(path, name.as_ref(), &file).map_err(cannot("copy", path))?;
            }
        }
        packer.archive.into_inner()?.flush()
    }
}

impl<W: Write> Packer<'_, W> {
    fn add_content(&mut self, folder: &Path, name: &Path) -> io::Result<()> {
        for child in names_in(&self.options.root.join(folder)).map_err(cannot("list", folder))? {
            let path = folder.join(&child);
            let name = name.join(&child);
            let file = self.options.root.join(&path).symlink_metadata().map_err(cannot("read", &path))?;
            let choice = (self.options.choose)(&path, &file);
            if choice == Choice::Take {
                self.add(&path, &name, &file).map_err(cannot("copy", &path))?;
            }
            if choice != Choice::Skip && file.is_dir() {
                self.add_content(&path, &name)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, name: &Path, file: &Metadata) -> io::Result<()> {
        let path = self.options.root.join(path);
        let mut header = Header::new_gnu();
        header.set_mode(file.mode() & 0o7777);
        header.set_mtime(file.mtime().max(0) as u64);
        header.set_uid(if self.options.keeps_owners { file.uid().into() } else { 0 });
        header.set_gid(if self.options.keeps_owners { file.gid().into() } else { 0 });
        header.set_size(0);
        let first_name = (file.is_file() && file.nlink() > 1)
            .then(|| self.linked.entry((file.dev(), file.ino())).or_insert_with(|| name.into()).clone());
        let link = match first_name.filter(|first| first != name) {
            Some(first) => Some((EntryType::Link, first)),
            None if file.is_symlink() => Some((EntryType::Symlink, fs::read_link(&path)?)),
            None => None,
        };
        let length = if file.is_file() { file.len() } else { 0 };
        writeln!(self.summary, "{name:?} {:o} {length} {link:?}", file.mode())?;
        if let Some((kind, target)) = link {
            header.set_entry_type(kind);
            self.archive.append_link(&mut header, name, target)
        } else if file.is_dir() {
            header.set_entry_type(EntryType::Directory);
            self.archive.append_data(&mut header, name, io::empty())
        } else if file.is_file() {
            header.set_entry_type(EntryType::Regular);
            header.set_size(length);
            let content = Content { file: File::open(&path)?.take(length), summary: self.summary };
            self.archive.append_data(&mut header, name, content)
        } else {
            Ok(())
        }
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        if count == 0 && !buffer.is_empty() && self.file.limit() > 0 {
            return Err(io::Error::other("it has changed while it was being read"));
        }
        self.summary.write_all(&buffer[..count]).map(|()| count)
    }
}
