//! Reads each kind of request, and passes it to the module that serves it.

use rustix::fs::AtFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::abi::{self, Body, InHeader, InitIn, InitOut, feature, opcode};
use crate::entries::EntryName;
use crate::listing::Listing;
use crate::{MAX_TRANSFER, Outcome, Result, Server, nodes, put};

const FEATURES: u64 = feature::ASYNC_READ
    | feature::POSIX_LOCKS
    | feature::BIG_WRITES
    | feature::FLOCK_LOCKS
    | feature::AUTO_INVAL_DATA
    | feature::DO_READDIRPLUS
    | feature::READDIRPLUS_AUTO
    | feature::PARALLEL_DIROPS
    | feature::MAX_PAGES
    | feature::INIT_EXT
    | feature::DIRECT_IO_ALLOW_MMAP;

fn is_change(code: u32) -> bool {
    use opcode::*;
    matches!(code, SETATTR | SYMLINK..=LINK | WRITE | CREATE | FALLOCATE | RENAME2)
}

impl Server {
    pub(crate) fn dispatch(
        &mut self,
        header: &InHeader,
        mut body: Body,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        let node = header.node;
        if is_change(header.opcode)
            && let Some(changed) = self.nodes.all.get(&node)
        {
            self.volumes[changed.volume].mark_dirty();
        }
        match header.opcode {
            opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => {
                self.forget(header, body);
                return Ok(Outcome::NoReply);
            }
            opcode::INIT => put(output, self.init(body)?),
            opcode::DESTROY => self.reset(),
            opcode::RELEASEDIR => {}
            opcode::LOOKUP..=opcode::STATFS | opcode::OPENDIR | opcode::READDIR | opcode::READDIRPLUS
                if node < nodes::FIRST =>
            {
                return self.serve_root(header, body, output);
            }
            opcode::LOOKUP => put(output, self.lookup(node, body.name()?)?),
            opcode::GETATTR => {
                let abi::GetattrIn { flags, handle, .. } = body.take()?;
                put(output, self.getattr(node, (flags & abi::GETATTR_HANDLE != 0).then_some(handle))?);
            }
            opcode::SETATTR => put(output, self.setattr(node, &body.take()?)?),
            opcode::READLINK => output.extend(self.readlink(node)?),
            opcode::STATFS => put(output, self.statfs(node)?),
            opcode::OPENDIR => self.locate_folder(node).map(|_| put(output, abi::OpenOut::default()))?,
            opcode::READDIR | opcode::READDIRPLUS => {
                let request: abi::TransferIn = body.take()?;
                self.list(
                    node,
                    request.offset,
                    Listing::new(output, &request, header.opcode == opcode::READDIRPLUS),
                )?;
            }
            // A monitor with no volumes has no thread for syncs.
            opcode::SYNCFS if self.volumes.is_empty() => {}
            opcode::FSYNC | opcode::FSYNCDIR | opcode::SYNCFS => return self.sync(header, body, output),
            opcode::WRITE => {
                let request = body.take()?;
                let written = self.write(&request, body.0)?;
                return self.finish_write(header, &request, written, output);
            }
            opcode::SETLKW => {
                let request: abi::LockIn = body.take()?;
                if !self.wait_for_lock(header, &request)? {
                    return Ok(Outcome::wait(header, request.as_bytes()));
                }
            }
            opcode::SYMLINK..=opcode::LINK | opcode::CREATE | opcode::RENAME2 => {
                self.change_names(header, body, output)?
            }
            _ => self.use_file(header, body, output)?,
        }
        Ok(Outcome::Reply)
    }

    fn change_names(&mut self, header: &InHeader, mut body: Body, output: &mut Vec<u8>) -> Result<()> {
        let node = header.node;
        let caller = (header.uid, header.gid);
        match header.opcode {
            opcode::SYMLINK => {
                put(output, self.symlink(EntryName::read(node, &mut body)?, caller, body.text()?)?)
            }
            opcode::MKNOD => {
                let abi::MknodIn { mode, .. } = body.take()?;
                put(output, self.mknod(EntryName::read(node, &mut body)?, caller, mode)?);
            }
            opcode::MKDIR => {
                let abi::MkdirIn { mode, .. } = body.take()?;
                put(output, self.mkdir(EntryName::read(node, &mut body)?, caller, mode)?);
            }
            opcode::LINK => {
                let original = body.take()?;
                put(output, self.link(EntryName::read(node, &mut body)?, original)?);
            }
            opcode::CREATE => {
                let request = body.take()?;
                let (entry, opened) = self.create(EntryName::read(node, &mut body)?, caller, &request)?;
                put(output, entry);
                put(output, opened);
            }
            opcode::UNLINK => self.remove(EntryName::read(node, &mut body)?, AtFlags::empty())?,
            opcode::RMDIR => self.remove(EntryName::read(node, &mut body)?, AtFlags::REMOVEDIR)?,
            opcode::RENAME => {
                let folder = body.take()?;
                self.rename(EntryName::read(node, &mut body)?, EntryName::read(folder, &mut body)?, 0)?;
            }
            opcode::RENAME2 => {
                let abi::Rename2In { folder, flags, .. } = body.take()?;
                self.rename(EntryName::read(node, &mut body)?, EntryName::read(folder, &mut body)?, flags)?;
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn use_file(&mut self, header: &InHeader, mut body: Body, output: &mut Vec<u8>) -> Result<()> {
        match header.opcode {
            opcode::OPEN => put(output, self.open(header.node, body.take::<abi::OpenIn>()?.flags)?),
            opcode::READ => self.read(&body.take()?, output)?,
            opcode::FALLOCATE => self.fallocate(&body.take()?)?,
            opcode::LSEEK => put(output, self.seek(&body.take()?)?),
            opcode::FLUSH => self.flush(header.node, &body.take()?)?,
            opcode::RELEASE => self.release(body.take()?),
            opcode::GETLK => put(output, self.test_lock(&body.take()?)?),
            opcode::SETLK => self.set_lock(&body.take()?)?,
            // Linux does without, or falls back to reading and writing, and does not ask again.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn init(&mut self, mut body: Body) -> Result<InitOut> {
        let InitIn { major, minor, flags, .. } = body.take()?;
        if major != abi::MAJOR {
            return Err(Errno::PROTO);
        }
        let more_flags = body.take::<u32>().ok().filter(|_| u64::from(flags) & feature::INIT_EXT != 0);
        self.reset();
        self.features = FEATURES & (u64::from(more_flags.unwrap_or(0)) << 32 | u64::from(flags));
        Ok(InitOut {
            major,
            minor: minor.min(abi::MINOR),
            max_readahead: MAX_TRANSFER as u32,
            flags: self.features as u32,
            flags2: (self.features >> 32) as u32,
            max_write: MAX_TRANSFER as u32,
            max_pages: (MAX_TRANSFER / 4096) as u16,
            time_granularity: 1,
            ..InitOut::default()
        })
    }

    fn forget(&mut self, header: &InHeader, mut body: Body) {
        match (header.opcode, body.take::<u64>()) {
            (opcode::FORGET, Ok(lookups)) => self.nodes.forget(header.node, lookups),
            (opcode::BATCH_FORGET, Ok(_count)) => {
                while let Ok([node, lookups]) = body.take::<[u64; 2]>() {
                    self.nodes.forget(node, lookups);
                }
            }
            _ => {}
        }
    }
}
