//! The page fault handler without which Firecracker cannot restore into huge pages.
//!
//! Firecracker connects to its socket, and sends a userfaultfd and a list of regions. Each fault is answered with
//! one huge page, straight from the mapped memory file.
#![allow(unsafe_code, reason = "maps a file, and has the kernel copy from it")]

use std::fs::File;
use std::io::{self, IoSliceMut, PipeReader, PipeWriter, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, IntoRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Deserialize;
use userfaultfd::{Event, Uffd};

use super::process::ProcessDir;

pub const SOCKET: &str = "pager";
const HUGE_PAGE: usize = super::HUGE_PAGE as usize;
const MAX_HANDSHAKE: usize = 4096;

/// A snapshot's memory, mapped for reading.
pub struct MemoryFile {
    start: *mut libc::c_void,
    length: usize,
}

// SAFETY: only the kernel reads the mapping, and nothing writes to it.
unsafe impl Send for MemoryFile {}
// SAFETY: as for `Send`.
unsafe impl Sync for MemoryFile {}

impl MemoryFile {
    pub fn map(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let length = file.metadata()?.len() as usize;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::SHARED, &file, 0)? };
        Ok(Self { start, length })
    }

    /// Empties its page tables, which would keep the pages in the page cache.
    pub fn release(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping, whose pages come back from the file.
        unsafe { madvise(self.start, self.length, Advice::LinuxDontNeed) }?;
        Ok(())
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and no pager has it any longer.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// A part of the guest's memory in Firecracker's address space, and where it is in the file.
#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: usize,
    size: usize,
    offset: usize,
}

/// Serves one Firecracker on a thread, until it is dropped.
pub struct Pager {
    faults: Arc<AtomicU64>,
    _in_use: PipeWriter,
}

struct Worker {
    memory: Arc<MemoryFile>,
    faults: Arc<AtomicU64>,
    /// Ends when the [`Pager`] is dropped.
    in_use: PipeReader,
    /// Firecracker's stderr, which its errors quote.
    log: File,
}

impl Pager {
    pub fn start(dir: &ProcessDir, memory: Arc<MemoryFile>) -> io::Result<Self> {
        let listener = UnixListener::bind(dir.socket(SOCKET))?;
        let (in_use, writer) = io::pipe()?;
        let faults = Arc::<AtomicU64>::default();
        let worker = Worker { memory, faults: faults.clone(), in_use, log: dir.stderr.try_clone()? };
        thread::Builder::new().name("pager".into()).spawn(move || worker.run(&listener))?;
        Ok(Self { faults, _in_use: writer })
    }

    /// How many huge pages it has copied.
    pub fn faults(&self) -> u64 {
        self.faults.load(Ordering::Relaxed)
    }
}

impl Worker {
    fn run(&self, listener: &UnixListener) -> io::Result<()> {
        if !self.wait_for(listener)? {
            return Ok(());
        }
        let (stream, _) = listener.accept()?;
        let firecracker = pidfd_open(socket_peercred(&stream)?.pid, PidfdFlags::empty())?;
        if let Err(error) = self.serve(&stream) {
            writeln!(&self.log, "cannot serve a page fault: {error}")?;
            // Its guest would wait for ever.
            pidfd_send_signal(firecracker, Signal::KILL)?;
        }
        Ok(())
    }

    fn serve(&self, stream: &UnixStream) -> io::Result<()> {
        let (uffd, regions) = receive_handshake(stream)?;
        while self.wait_for(&uffd)? {
            // With no balloon, there is no other event.
            if let Some(Event::Pagefault { addr, .. }) = uffd.read_event().map_err(io::Error::other)? {
                self.copy(&uffd, &regions, addr.addr() / HUGE_PAGE * HUGE_PAGE)?;
            }
        }
        Ok(())
    }

    fn copy(&self, uffd: &Uffd, regions: &[Region], page: usize) -> io::Result<()> {
        let offset_in = |region: &Region| {
            let within =
                page.checked_sub(region.base_host_virt_addr).filter(|within| *within < region.size)?;
            Some(region.offset + within).filter(|offset| offset + HUGE_PAGE <= self.memory.length)
        };
        let offset = regions.iter().find_map(offset_in).ok_or(io::ErrorKind::InvalidData)?;
        let source = self.memory.start.wrapping_byte_add(offset);
        // Counted first, since the copy lets the guest go on.
        self.faults.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the source is within the mapping, and the destination is in Firecracker's process.
        match unsafe { uffd.copy(source, ptr::without_provenance_mut(page), HUGE_PAGE, true) } {
            // Two of its threads have asked for the page, and the first copy has woken both.
            Err(userfaultfd::Error::CopyFailed(errno)) if errno as i32 == libc::EEXIST => {
                self.faults.fetch_sub(1, Ordering::Relaxed);
                Ok(())
            }
            copied => copied.map(drop).map_err(io::Error::other),
        }
    }

    /// Waits until `source` can be read, and returns false if the pager is dropped first.
    fn wait_for(&self, source: &impl AsFd) -> io::Result<bool> {
        let mut descriptors = [PollFd::new(&self.in_use, PollFlags::IN), PollFd::new(source, PollFlags::IN)];
        retry_on_intr(|| poll(&mut descriptors, None))?;
        Ok(descriptors[0].revents().is_empty())
    }
}

fn receive_handshake(stream: &UnixStream) -> io::Result<(Uffd, Vec<Region>)> {
    let mut body = [0; MAX_HANDSHAKE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(stream, &mut [IoSliceMut::new(&mut body)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let descriptor = descriptor.ok_or_else(|| io::Error::other("no userfaultfd has come"))?;
    // SAFETY: the descriptor is open, and has no other owner.
    let uffd = unsafe { Uffd::from_raw_fd(descriptor.into_raw_fd()) };
    Ok((uffd, serde_json::from_slice(&body[..received.bytes])?))
}
