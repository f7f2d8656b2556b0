//! Reading and writing open files.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};

use crate::abi::{self, FallocateIn, LseekIn, TransferIn};
use crate::host::Stat;
use crate::quota::cost;
use crate::volume::ResolvedFile;
use crate::{MAX_TRANSFER, Result, Server};

impl Server {
    pub(crate) fn read(&mut self, request: &TransferIn, output: &mut Vec<u8>) -> Result<()> {
        let file = self.file(request.handle)?;
        let start = output.len();
        let end = start + (request.size as usize).min(MAX_TRANSFER);
        output.resize(end, 0);
        let mut filled = start;
        // Linux takes a short read for the end of the file.
        while filled < end {
            match rustix::io::pread(
                file,
                &mut output[filled..],
                request.offset.saturating_add((filled - start) as u64),
            )? {
                0 => break,
                count => filled += count,
            }
        }
        output.truncate(filled);
        self.io_bytes[0] += (filled - start) as u64;
        Ok(())
    }

    pub(crate) fn write(&mut self, request: &TransferIn, data: &[u8]) -> Result<u32> {
        let data = [IoSlice::new(data.get(..request.size as usize).ok_or(Errno::INVAL)?)];
        // The host finds the end, so that sandboxes which append to one file lose nothing of each other's.
        let appends =
            request.flags & OFlags::APPEND.bits() != 0 && request.transfer_flags & abi::WRITE_FROM_CACHE == 0;
        // 9p appends at the length that it last saw under the file's name, so it has to look again.
        let volume = self.ensure_open(request.handle)?.2;
        if appends
            && self.volumes[volume].may_be_9p
            && matches!(self.stat_handle(request.handle), Err(Errno::STALE))
        {
            return Err(Errno::STALE);
        }
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        // To pwritev2, an offset of -1 is the descriptor's own.
        let offset = i64::try_from(request.offset).or(Err(Errno::INVAL))? as u64;
        let mut written = 0;
        self.extend(request.handle, (!appends).then_some(offset), request.size.into(), |file| {
            written = rustix::io::pwritev2(file, &data, offset, flags)?;
            Ok(written as u64)
        })?;
        self.io_bytes[1] += written as u64;
        if request.transfer_flags & abi::WRITE_CLEARS_SET_ID != 0 {
            self.clear_set_id(request.handle)?;
        }
        Ok(written as u32)
    }

    pub(crate) fn fallocate(
        &mut self,
        &FallocateIn { handle, offset, length, mode, .. }: &FallocateIn,
    ) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        let known = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        let volume = self.ensure_open(handle)?.2;
        let grows = !mode.contains(FallocateFlags::KEEP_SIZE);
        // Space past a file's end would not count for the quota.
        let hides_space = !grows
            && !mode.contains(FallocateFlags::PUNCH_HOLE)
            && self.volumes[volume].quota.limit.is_some();
        if !known.contains(mode) || hides_space {
            return Err(Errno::OPNOTSUPP);
        }
        let (start, growth) = if grows { (offset, length) } else { (0, 0) };
        self.extend(handle, Some(start), growth, |file| {
            fs::fallocate(file, mode, offset, length).map(|()| growth)
        })
    }

    /// Has `fill` put up to `length` bytes at `start`, or else at the end, and say how many it has.
    fn extend(
        &mut self,
        handle: u64,
        start: Option<u64>,
        length: u64,
        fill: impl FnOnce(BorrowedFd) -> Result<u64>,
    ) -> Result<()> {
        let (_, path, volume) = self.ensure_open(handle)?;
        let path = path.to_vec();
        let id = self.handles[&handle].node;
        self.volumes[volume].check_content(&path)?;
        let runtime = &mut self.node(id)?.runtime;
        runtime.cached = None;
        if runtime.orphan.is_none() && self.volumes[volume].quota.limit.is_none() {
            return fill(self.file(handle)?).map(drop);
        }
        let ResolvedFile { file, stat: Stat { size, .. }, .. } = self.resolve_handle(handle)?;
        let reach = |length: u64| size.max(start.unwrap_or(size).saturating_add(length));
        self.resize(id, size, reach(length), || fill(file.as_fd()).map(reach))
    }

    /// Has `change` take a file from its `old` length to at most `new`, and return the length that results.
    pub(crate) fn resize(
        &mut self,
        id: u64,
        old: u64,
        new: u64,
        change: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let index = self.node(id)?.volume;
        let paid = cost(old.max(new));
        self.charge(index, paid - cost(old))?;
        let node = self.nodes.get(id).ok_or(Errno::STALE)?;
        let volume = &mut self.volumes[index];
        let changed = change();
        let length = changed.unwrap_or(old);
        match &mut node.runtime.orphan {
            Some(orphan) => {
                volume.quota.refund(paid - cost(old));
                volume.quota.orphaned =
                    volume.quota.orphaned.saturating_add(cost(length)).saturating_sub(cost(orphan.size));
                orphan.size = length;
            }
            None => volume.quota.refund(paid - cost(length)),
        }
        changed.map(drop)
    }

    pub(crate) fn seek(&mut self, request: &LseekIn) -> Result<u64> {
        let position = match request.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(request.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.file(request.handle)?, position)
    }
}
