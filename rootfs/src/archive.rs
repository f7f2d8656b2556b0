//! Reads a tar stream into a tree, and its files' data into an image.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};

use tar::{Entry, EntryType, Header};
use thawbox_store::{Blob, Blobs};

use crate::budget::Budget;
use crate::erofs::{self, Writer};
use crate::pax::{self, HeaderRecorder, Records};
use crate::tree::{Attributes, Content, Device, Node, Time, Tree};
use crate::{Error, Problem};

const MAX_SYMLINK_BYTES: usize = 4095;

/// How a tar stream is interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TarKind {
    /// Files, and nothing else.
    Plain,
    /// Changes to the layers below. Some tools write no end marker, so only a digest shows that it is whole.
    Layer,
}

/// Stores the files of an uncompressed tar stream as an erofs image. The same stream gives the same bytes.
pub fn image_from_tar(stream: impl Read, blobs: &Blobs) -> Result<Blob, Error> {
    let output = blobs.new_file()?;
    convert(stream, Writer::new(&output))?;
    Ok(blobs.add(output)?)
}

/// Makes a whole image of one stream.
pub(crate) fn convert(stream: impl Read, mut image: Writer) -> Result<(), Error> {
    let mut tree = Tree::new();
    unpack(stream, TarKind::Plain, &mut tree, &mut image, &Budget::largest())?;
    image.finish(&tree)
}

/// Applies the members of `stream` on top of what `tree` already holds.
pub fn unpack(
    stream: impl Read,
    kind: TarKind,
    tree: &mut Tree,
    image: &mut Writer,
    budget: &Budget,
) -> Result<(), Error> {
    tree.begin_layer();
    let recorder = HeaderRecorder::new(BufReader::new(budget.meter(stream)), kind == TarKind::Plain);
    let mut archive = tar::Archive::new(&recorder);
    let mut entries = archive.entries().map_err(Error::Archive)?;
    while let Some((entry, records)) = recorder.next_member(|| entries.next()).map_err(Error::Archive)? {
        let mut member = Member { entry, records };
        budget.add_entry(member.entry.size(), member.metadata_bytes())?;
        member.add_to(kind, tree, image)?;
        budget.check_tree(tree)?;
        io::copy(&mut member.entry, &mut io::sink()).map_err(Error::Archive)?;
    }
    // Its writer may still be sending the padding that ends an archive.
    io::copy(&mut &recorder, &mut io::sink()).map(drop).map_err(Error::Archive)
}

struct Member<'a, R: Read> {
    entry: Entry<'a, R>,
    records: Records,
}

impl<R: Read> Member<'_, R> {
    /// Roughly how much memory its names and records take.
    fn metadata_bytes(&self) -> usize {
        let records =
            self.records.iter().map(|(key, value)| size_of::<[Vec<u8>; 2]>() + key.len() + value.len());
        self.entry.path_bytes().len() + self.link_target().len() + records.sum::<usize>()
    }

    fn add_to(&mut self, kind: TarKind, tree: &mut Tree, image: &mut Writer) -> Result<(), Error> {
        let path = self.record("path").map_or_else(|| self.entry.path_bytes().into_owned(), Vec::from);
        let refuse = |problem| Error::Member { path: String::from_utf8_lossy(&path).into_owned(), problem };
        self.check_extent().map_err(refuse)?;
        if kind == TarKind::Layer && tree.apply_whiteout(&path).map_err(refuse)? {
            return Ok(());
        }
        let content = match self.entry.header().entry_type() {
            EntryType::XGlobalHeader => return Ok(()),
            EntryType::Link => return tree.hard_link(&path, &self.link_target()).map_err(refuse),
            EntryType::Directory => Ok(Content::Folder(BTreeMap::new())),
            // Before POSIX, only the slash marked a folder.
            EntryType::Regular if path.ends_with(b"/") => Ok(Content::Folder(BTreeMap::new())),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let promised = self.entry.size();
                let (first_block, bytes) = image.add_data(&mut self.entry)?;
                (bytes == promised).then_some(Content::File { first_block, bytes }).ok_or(Problem::CutShort)
            }
            EntryType::Symlink => symlink(self.link_target()),
            EntryType::Char => device(self.entry.header()).map(Content::CharacterDevice),
            EntryType::Block => device(self.entry.header()).map(Content::BlockDevice),
            EntryType::Fifo => Ok(Content::Fifo),
            other => Err(Problem::UnknownType(other.as_byte().into())),
        };
        let node = content.and_then(|content| Ok(Node { content, attributes: self.attributes()? }));
        node.and_then(|node| tree.insert(&path, node)).map_err(refuse)
    }

    /// Refuses a member whose data the `tar` crate would misread.
    fn check_extent(&self) -> Result<(), Problem> {
        if self.records.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
            return Err(Problem::PaxSparse);
        }
        match self.record("size") {
            Some(size) if pax::number(size) != Some(self.entry.size()) => Err(Problem::BadField("size")),
            _ => Ok(()),
        }
    }

    /// Refuses an ACL that would be dropped, which would give the file's group what the ACL gave to others.
    fn check_acls(&self) -> Result<(), Problem> {
        for kind in ["access", "default"] {
            let text = self.record(&format!("SCHILY.acl.{kind}")).unwrap_or_default();
            // An access ACL without a mask only repeats the mode.
            let matters = if kind == "access" {
                text.windows(5).any(|word| word == b"mask:")
            } else {
                !text.is_empty()
            };
            if matters && self.record(&format!("SCHILY.xattr.system.posix_acl_{kind}")).is_none() {
                return Err(Problem::TextAcl);
            }
        }
        Ok(())
    }

    fn attributes(&self) -> Result<Attributes, Problem> {
        self.check_acls()?;
        let header = self.entry.header();
        let id = |key, in_header: io::Result<u64>| {
            let id = self.record(key).map_or_else(|| in_header.ok()?.try_into().ok(), pax::number);
            id.ok_or(Problem::BadField(key))
        };
        // GNU tar writes a time before 1970 in two's complement.
        let whole_seconds = || Some(Time { seconds: header.mtime().ok()?.cast_signed(), nanoseconds: 0 });
        let modified = self.record("mtime").map_or_else(whole_seconds, pax::time);
        let xattrs = self
            .records
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone())));
        let attributes = Attributes {
            permissions: (header.mode().map_err(|_| Problem::BadField("mode"))? & 0o7777) as u16,
            uid: id("uid", header.uid())?,
            gid: id("gid", header.gid())?,
            modified: modified.ok_or(Problem::BadField("mtime"))?,
            xattrs: xattrs.collect(),
        };
        erofs::xattrs_fit(&attributes).then_some(attributes).ok_or(Problem::XattrsTooLarge)
    }

    fn link_target(&self) -> Vec<u8> {
        let in_header = || self.entry.link_name_bytes().unwrap_or_default().into_owned();
        self.record("linkpath").map_or_else(in_header, Vec::from)
    }

    fn record(&self, key: &str) -> Option<&[u8]> {
        self.records.get(key.as_bytes()).map(Vec::as_slice)
    }
}

fn symlink(target: Vec<u8>) -> Result<Content, Problem> {
    let valid = (1..=MAX_SYMLINK_BYTES).contains(&target.len()) && !target.contains(&0);
    valid.then_some(Content::Symlink(target)).ok_or(Problem::BadSymlink)
}

/// Linux has 12 bits for a major number and 20 for a minor one.
fn device(header: &Header) -> Result<Device, Problem> {
    match (header.device_major(), header.device_minor()) {
        (Ok(Some(major @ ..0x1000)), Ok(Some(minor @ ..0x10_0000))) => Ok(Device { major, minor }),
        _ => Err(Problem::BadField("device number")),
    }
}
