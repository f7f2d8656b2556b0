//! Reading folders. Each request opens its folder anew and seeks in it, as NFS does, so none stays open.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::fs::{self, RawDir, SeekFrom};
use zerocopy::IntoBytes;

use crate::abi::{Dirent, EntryOut, Name, TransferIn};
use crate::lookup::inode_number;
use crate::{MAX_TRANSFER, Result, Server, host};

/// What one read of the host's folder takes in. Linux asks for a page at a time.
const BATCH_BYTES: usize = 8 << 10;

/// The entries of one reply.
pub(crate) struct Listing<'a> {
    output: &'a mut Vec<u8>,
    end: usize,
    with_attributes: bool,
}

impl<'a> Listing<'a> {
    pub(crate) fn new(output: &'a mut Vec<u8>, request: &TransferIn, with_attributes: bool) -> Self {
        Self { end: output.len() + (request.size as usize).min(MAX_TRANSFER), output, with_attributes }
    }

    /// Adds an entry, unless it does not fit. `attributes` is called only if its result is sent.
    pub(crate) fn add(
        &mut self,
        dirent: Dirent,
        name: &[u8],
        attributes: impl FnOnce() -> Option<EntryOut>,
    ) -> bool {
        let prefix = if self.with_attributes { size_of::<EntryOut>() } else { 0 };
        let end = self.output.len() + (prefix + size_of::<Dirent>() + name.len()).next_multiple_of(8);
        if end > self.end {
            return false;
        }
        if self.with_attributes {
            // With no node, the guest looks the name up when it needs to.
            self.output.extend(attributes().unwrap_or_default().as_bytes());
        }
        self.output.extend(Dirent { name_length: name.len() as u32, ..dirent }.as_bytes());
        self.output.extend(name);
        self.output.resize(end, 0);
        true
    }
}

impl Server {
    pub(crate) fn list(&mut self, id: u64, offset: u64, mut listing: Listing) -> Result<()> {
        let folder = self.locate_folder(id)?;
        let file = host::open_folder(folder.file.as_fd())?;
        fs::seek(&file, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut entries = RawDir::new(&file, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let bytes = entry.file_name().to_bytes();
            // "." and ".." are listed, but are not names.
            let name = Name::new(bytes).ok();
            if name.is_some_and(|name| self.volumes[folder.volume].is_hidden(&folder.child_path(name))) {
                continue;
            }
            let dirent = Dirent {
                inode: inode_number(folder.volume, folder.stat.file_id.device, entry.ino()),
                next: entry.next_entry_cookie(),
                name_length: 0,
                kind: kind_of(entry.file_type()),
            };
            let attributes = || {
                let found = self.child(&folder, name?).ok()?;
                self.reply_to_lookup(id, name?, found.volume, &found.stat).ok()
            };
            if !listing.add(dirent, bytes, attributes) {
                break;
            }
        }
        Ok(())
    }
}

/// A `d_type`.
pub(crate) fn kind_of(kind: fs::FileType) -> u32 {
    if kind == fs::FileType::Unknown { 0 } else { kind.as_raw_mode() >> 12 }
}
