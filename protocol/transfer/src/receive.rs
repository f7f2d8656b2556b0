//! Reads a tree from the stream, and trusts none of it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use thawbox_protocol::message;

use crate::destination::Target;
use crate::folder::Folder;
use crate::format::{Attributes, MAX_DEPTH, Record, VERSION};
use crate::names::{checked_name, checked_target, top_name};
use crate::{Error, Summary};

/// Reads one tree, and nothing after it, and puts it at `destination`.
///
/// If that is a folder, the sender chooses the names that appear in it. So this is for the guest. The host
/// uses [`receive_from`].
pub fn receive(reader: &mut impl Read, destination: &Path) -> Result<Summary, Error> {
    Receiver { reader, summary: Summary::default() }.receive_root(None, destination)
}

/// As [`receive`], but accepts only what a sender that was asked for `source` should send.
///
/// Asked for `/a/b`, the sender can put nothing but `b` in a folder at `destination`.
pub fn receive_from(reader: &mut impl Read, source: &Path, destination: &Path) -> Result<Summary, Error> {
    Receiver { reader, summary: Summary::default() }.receive_root(Some(source), destination)
}

struct Receiver<R> {
    reader: R,
    summary: Summary,
}

impl<R: Read> Receiver<R> {
    fn fill(&mut self, body: &mut Vec<u8>) -> Result<(), Error> {
        message::receive_into(&mut self.reader, body).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => {
                Error::Stream(io::Error::new(cause.kind(), "the sender stopped early"))
            }
            _ => Error::Stream(cause),
        })
    }

    /// The next record, which borrows from `body`.
    fn next<'a>(&mut self, body: &'a mut Vec<u8>) -> Result<Record<'a>, Error> {
        self.fill(body)?;
        match postcard::from_bytes(body) {
            Ok(Record::Failed(reason)) => Err(Error::Sender(reason.to_owned())),
            Ok(record) => Ok(record),
            Err(_) => Err(Error::Malformed("a record cannot be decoded")),
        }
    }

    fn receive_root(mut self, source: Option<&Path>, destination: &Path) -> Result<Summary, Error> {
        let mut body = Vec::new();
        self.fill(&mut body)?;
        let version = message::decode(&body).map_err(|_| Error::Malformed("it has no version"))?;
        if version != VERSION {
            return Err(Error::Version(version));
        }
        let (is_folder, name, attributes) = match self.next(&mut body)? {
            Record::File { name, attributes } => (false, Some(checked_name(name)?), attributes),
            Record::Folder { name, attributes } if name.is_empty() => (true, None, attributes),
            Record::Folder { name, attributes } => (true, Some(checked_name(name)?), attributes),
            _ => return Err(Error::Malformed("it starts with neither a file nor a folder")),
        };
        if source.is_some_and(|source| top_name(source) != name) {
            return Err(Error::Malformed("it holds something other than what was asked for"));
        }
        match Target::find(destination, name, is_folder)? {
            Target::Contents(folder) => self.receive_entries(&folder, 1)?,
            Target::Entry(parent, name) if is_folder => self.receive_folder(&parent, &name, attributes, 1)?,
            Target::Entry(parent, name) => self.receive_file(&parent, &name, attributes)?,
        }
        Ok(self.summary)
    }

    fn receive_folder(
        &mut self,
        parent: &Folder,
        name: &OsStr,
        sent: Attributes,
        depth: usize,
    ) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep(parent.path_of(name)));
        }
        parent.fill_child(name, sent, |child| self.receive_entries(child, depth))
    }

    fn receive_entries(&mut self, folder: &Folder, depth: usize) -> Result<(), Error> {
        loop {
            let mut body = Vec::new();
            match self.next(&mut body)? {
                Record::File { name, attributes } => {
                    self.receive_file(folder, checked_name(name)?, attributes)?
                }
                Record::Folder { name, attributes } => {
                    // A record can be padded to megabytes, which must not be held at every level.
                    let name = checked_name(name)?.to_owned();
                    drop(body);
                    self.receive_folder(folder, &name, attributes, depth + 1)?;
                }
                Record::Link { name, attributes, target } => {
                    folder.add_link(checked_name(name)?, checked_target(target)?, attributes)?;
                    self.summary.files += 1;
                }
                Record::Skipped { name } => self.summary.skip(&folder.path_of(checked_name(name)?)),
                Record::End => return Ok(()),
                _ => return Err(Error::Malformed("it has data outside a file")),
            }
        }
    }

    fn receive_file(&mut self, folder: &Folder, name: &OsStr, attributes: Attributes) -> Result<(), Error> {
        let mut incoming = folder.start_file(name)?;
        let mut body = Vec::new();
        loop {
            match self.next(&mut body)? {
                Record::Data(data) => {
                    incoming.write(data)?;
                    self.summary.bytes += data.len() as u64;
                }
                Record::End => break,
                _ => return Err(Error::Malformed("a file has no end")),
            }
        }
        self.summary.files += 1;
        incoming.publish(attributes)
    }
}
