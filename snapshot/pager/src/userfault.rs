//! userfaultfd: it catches the first touch of a missing page, and notes the first write to a protected one.
#![allow(unsafe_code, reason = "opens the descriptor, and has the kernel copy pages into guest memory")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::thread;

use thawbox_snapshot::{PAGE, Page};
use userfaultfd::{Event, RegisterMode, Uffd};

use crate::{Error, Mapping};

/// `UFFD_FEATURE_WP_ASYNC`, from Linux 6.7: the kernel lifts a page's protection by itself when the page is written.
const WP_ASYNC: u64 = 1 << 15;

/// A userfaultfd that catches faults from the kernel too, which is where KVM touches guest memory.
#[derive(Clone)]
pub struct Pager {
    uffd: Arc<Uffd>,
    /// Whether [`Self::protect`] can be used.
    pub(crate) can_protect: bool,
}

impl Pager {
    /// Fails where this process may not use userfaultfd.
    pub fn new() -> Result<Self, Error> {
        let open =
            |features| open(features).map(|uffd| Self { uffd: Arc::new(uffd), can_protect: features != 0 });
        open(WP_ASYNC).or_else(|_| open(0)).map_err(|cause| Error::NoUserfaultfd(cause.to_string()))
    }

    /// Makes each first touch of the anonymous `pages` wait for the thread of [`Self::serve`].
    pub fn catch_missing(&self, mapping: &Mapping, pages: Range<u64>) -> Result<(), Error> {
        let (address, bytes) = mapping.span(pages);
        self.uffd.register(address, bytes).map(drop).map_err(uffd_error("register memory with userfaultfd"))
    }

    /// Readies `pages` for [`Self::protect`], which also keeps Linux from mapping the neighbours of a page that
    /// is read. It undoes [`Self::catch_missing`]. Old kernels refuse it for files.
    pub fn watch(&self, mapping: &Mapping, pages: Range<u64>) -> bool {
        let (address, bytes) = mapping.span(pages);
        self.uffd.register_with_mode(address, bytes, RegisterMode::WRITE_PROTECT).is_ok()
    }

    /// Hides `pages` from [`Mapping::touched`] until they are written, whether by a vCPU or by a device.
    /// Pages for which it fails stay visible.
    pub(crate) fn protect(&self, mapping: &Mapping, pages: Range<u64>) {
        let (address, bytes) = mapping.span(pages);
        let _ = self.uffd.write_protect(address, bytes);
    }

    /// Starts a thread that calls `on_start`, and then `serve` with each page of `mapping` that a thread waits for.
    ///
    /// If anything goes wrong, it calls `fail`, which must end the process: once the descriptor
    /// closes, the pages that have not arrived would silently read as zeros.
    pub fn serve(
        &self,
        mapping: Arc<Mapping>,
        on_start: impl FnOnce() + Send + 'static,
        mut serve: impl FnMut(u64) -> Result<(), Error> + Send + 'static,
        fail: fn(Error) -> !,
    ) -> Result<(), Error> {
        let uffd = Arc::clone(&self.uffd);
        let thread = thread::Builder::new().name("pager".into()).spawn(move || {
            on_start();
            loop {
                let served = match uffd.read_event().map_err(cause_of) {
                    Ok(Some(Event::Pagefault { addr, .. })) => mapping.page_at(addr.addr()).map(&mut serve),
                    Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                        fail(Error::Memory("wait for a page fault", cause))
                    }
                    _ => None,
                };
                if let Some(Err(error)) = served {
                    fail(error);
                }
            }
        });
        thread.map(drop).map_err(Error::memory("start the pager"))
    }

    /// Puts `content` in page `number`, unless that has arrived already. It wakes nobody.
    pub fn copy(&self, mapping: &Mapping, number: u64, content: &Page) -> Result<(), Error> {
        let (address, _) = mapping.span(number..number + 1);
        loop {
            // SAFETY: the source is a whole page, and the kernel only fills a page that is missing.
            let copied = unsafe { self.uffd.copy(content.as_ptr().cast(), address, PAGE, false) };
            let Err(cause) = copied.map_err(cause_of) else { return Ok(()) };
            match cause.raw_os_error() {
                Some(libc::EAGAIN) => {}
                Some(libc::EEXIST) => return Ok(()),
                _ => return Err(Error::Memory("copy a page into guest memory", cause)),
            }
        }
    }

    /// Has the threads that wait for `pages` try again.
    pub fn wake(&self, mapping: &Mapping, pages: Range<u64>) -> Result<(), Error> {
        let (address, bytes) = mapping.span(pages);
        self.uffd.wake(address, bytes).map_err(uffd_error("wake a thread"))
    }
}

/// Through the device, or else the system call, which the crate would not try once the device has refused.
fn open(features: u64) -> io::Result<Uffd> {
    const API: u32 = 0xaa;
    let checked = |result: i32| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let device = File::options().read(true).write(true).open("/dev/userfaultfd");
    // SAFETY: both calls take only flags, and return a new descriptor.
    let uffd = unsafe {
        Uffd::from_raw_fd(match device {
            Ok(device) => checked(libc::ioctl(device.as_raw_fd(), libc::_IO(API, 0), libc::O_CLOEXEC))?,
            Err(cause) => {
                checked(libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) as i32).map_err(|refusal| {
                    io::Error::other(format!("/dev/userfaultfd: {cause}, and the system call: {refusal}"))
                })?
            }
        })
    };
    let mut handshake = [API.into(), features, 0];
    // SAFETY: that is `struct uffdio_api`, which `UFFDIO_API` reads and updates.
    checked(unsafe {
        libc::ioctl(uffd.as_raw_fd(), libc::_IOWR::<[u64; 3]>(API, 0x3f), &raw mut handshake)
    })?;
    Ok(uffd)
}

fn uffd_error(action: &'static str) -> impl Fn(userfaultfd::Error) -> Error {
    move |error| Error::Memory(action, cause_of(error))
}

fn cause_of(error: userfaultfd::Error) -> io::Error {
    use userfaultfd::Error::{CopyFailed, PartiallyCopied, SystemError};
    match error {
        CopyFailed(errno) | SystemError(errno) => io::Error::from_raw_os_error(errno as i32),
        PartiallyCopied(_) => io::Error::from_raw_os_error(libc::EAGAIN),
        other => io::Error::other(other),
    }
}
