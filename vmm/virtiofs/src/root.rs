//! The root of the file system, which only the guest's agent uses. It holds a folder for each volume, and the
//! two names of [`thawbox_protocol::virtiofs`]. Its owner is the default owner of all files.

use std::fmt::Write;
use std::os::fd::AsFd;

use rustix::fs::FileType;
use rustix::io::Errno;
use thawbox_protocol::virtiofs::{INTERRUPT_PREFIX, WAITING};

use crate::abi::{
    Attr, AttrOut, Body, Dirent, EntryOut, InHeader, Name, OpenOut, ROOT, SetattrIn, StatfsOut, TransferIn,
};
use crate::abi::{change, opcode};
use crate::listing::{Listing, kind_of};
use crate::nodes::Location;
use crate::{Outcome, Result, Server, put};

const WAITING_NODE: u64 = 2;

impl Server {
    pub(crate) fn serve_root(
        &mut self,
        header: &InHeader,
        mut body: Body,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        match (header.node, header.opcode) {
            (ROOT, opcode::LOOKUP) => put(output, self.lookup_in_root(body.name()?)?),
            (ROOT, opcode::SETATTR) => {
                let request: SetattrIn = body.take()?;
                if request.valid & (change::UID | change::GID) != change::UID | change::GID {
                    return Err(Errno::PERM);
                }
                self.owner = (request.uid, request.gid);
                put(output, AttrOut { attr: attributes(ROOT), ..AttrOut::default() });
            }
            (ROOT | WAITING_NODE, opcode::GETATTR) => {
                put(output, AttrOut { attr: attributes(header.node), ..AttrOut::default() })
            }
            (ROOT, opcode::OPENDIR) => put(output, OpenOut::default()),
            (ROOT, opcode::STATFS) => {
                put(output, StatfsOut { max_name: Name::MAX_BYTES as u32, ..StatfsOut::default() })
            }
            (ROOT, opcode::READDIR | opcode::READDIRPLUS) => {
                let request: TransferIn = body.take()?;
                let mut listing = Listing::new(output, &request, header.opcode == opcode::READDIRPLUS);
                let mut rest = (1..).zip(&self.volumes).skip(request.offset as usize);
                rest.all(|(next, volume)| {
                    let dirent = Dirent {
                        inode: WAITING_NODE + next,
                        next,
                        name_length: 0,
                        kind: kind_of(FileType::Directory),
                    };
                    listing.add(dirent, volume.name.as_bytes(), || None)
                });
            }
            (WAITING_NODE, opcode::READLINK) if self.locks.waiting.is_empty() => {
                return Ok(Outcome::wait(header, &[]));
            }
            (WAITING_NODE, opcode::READLINK) => {
                let mut text = String::new();
                for (request, (thread, _)) in &self.locks.waiting {
                    let _ = write!(text, "{request}:{thread} ");
                }
                output.extend(text.trim_end().as_bytes());
            }
            _ => return Err(Errno::PERM),
        }
        Ok(Outcome::Reply)
    }

    fn lookup_in_root(&mut self, name: Name) -> Result<EntryOut> {
        let name = str::from_utf8(name.bytes()).or(Err(Errno::NOENT))?;
        if name == WAITING {
            return Ok(EntryOut {
                node: WAITING_NODE,
                attr: attributes(WAITING_NODE),
                ..EntryOut::default()
            });
        }
        if let Some(request) = name.strip_prefix(INTERRUPT_PREFIX).and_then(|number| number.parse().ok()) {
            self.locks.waiting.entry(request).and_modify(|(_, is_interrupted)| *is_interrupted = true);
        }
        let index = self.volumes.iter().position(|volume| volume.name == name).ok_or(Errno::NOENT)?;
        let stat = self.volumes[index].stat(self.volumes[index].root.as_fd())?;
        let (id, _) = self.nodes.count_lookup(index, Location::Root, &stat);
        self.entry(id, &stat)
    }
}

fn attributes(node: u64) -> Attr {
    let kind = if node == ROOT { FileType::Directory } else { FileType::Symlink };
    Attr { inode: node, mode: kind.as_raw_mode() | 0o700, links: 1, ..Attr::default() }
}
