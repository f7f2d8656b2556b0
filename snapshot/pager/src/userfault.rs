//! Serving page faults through userfaultfd.
#![allow(unsafe_code, reason = "has the kernel copy pages into guest memory")]

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use thawbox_snapshot::{PAGE, Page};
use userfaultfd::{Event, Uffd, UffdBuilder};

use crate::{Error, Mapping};

/// A userfaultfd that catches faults from the kernel too, which is where KVM touches guest memory.
pub struct Pager {
    uffd: Uffd,
    on_start: Option<Box<dyn FnOnce() + Send>>,
}

/// A thread that is waiting for a page.
pub struct Fault<'a> {
    uffd: &'a Uffd,
    mapping: &'a Mapping,
    /// The page that it needs.
    pub page: u64,
}

impl Pager {
    /// Fails where this process may not use userfaultfd.
    pub fn new() -> Result<Self, Error> {
        let uffd = UffdBuilder::new().close_on_exec(true).user_mode_only(false).create();
        let uffd = uffd.map_err(|error| Error::NoUserfaultfd(cause_of(error).to_string()))?;
        Ok(Self { uffd, on_start: None })
    }

    /// Has its thread call `on_start` before anything else.
    pub fn on_thread_start(self, on_start: impl FnOnce() + Send + 'static) -> Self {
        Self { on_start: Some(Box::new(on_start)), ..self }
    }

    /// Has `serve` answer each first touch of the anonymous `pages` of `mapping`, on a thread of its own.
    ///
    /// If anything goes wrong, that thread calls `fail`, which must end the process: once the descriptor
    /// closes, the pages that have not arrived would silently read as zeros.
    pub fn start(
        mut self,
        mapping: Arc<Mapping>,
        pages: impl Iterator<Item = Range<u64>>,
        mut serve: impl FnMut(&Fault) -> Result<(), Error> + Send + 'static,
        fail: fn(Error) -> !,
    ) -> Result<(), Error> {
        for run in pages {
            let (address, bytes) = mapping.span(run);
            self.uffd.register(address, bytes).map_err(uffd_error("register memory with userfaultfd"))?;
        }
        let thread = thread::Builder::new().name("pager".into()).spawn(move || {
            if let Some(on_start) = self.on_start.take() {
                on_start();
            }
            loop {
                if let Err(error) = self.serve_next(&mapping, &mut serve) {
                    fail(error);
                }
            }
        });
        thread.map(drop).map_err(Error::memory("start the pager"))
    }

    fn serve_next(
        &self,
        mapping: &Mapping,
        serve: &mut impl FnMut(&Fault) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let address = match self.uffd.read_event().map_err(cause_of) {
            Ok(Some(Event::Pagefault { addr, .. })) => addr.addr(),
            Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                return Err(Error::Memory("wait for a page fault", cause));
            }
            _ => return Ok(()),
        };
        let Some(page) = mapping.page_at(address) else { return Ok(()) };
        serve(&Fault { uffd: &self.uffd, mapping, page })
    }
}

impl Fault<'_> {
    /// The aligned group of `size` pages that holds the wanted one. That comes last, so that its thread does not
    /// wake only to fault on a neighbour.
    pub fn group(&self, size: u64) -> impl Iterator<Item = u64> {
        let first = self.page - self.page % size;
        (first..first + size).filter(|page| *page != self.page).chain([self.page])
    }

    /// Puts `content` in page `number` and wakes whoever waits for it. `false` means that the page needed
    /// nothing: it had arrived already, or the guest has freed it.
    pub fn fill(&self, number: u64, content: &Page) -> Result<bool, Error> {
        let (address, _) = self.mapping.span(number..number + 1);
        loop {
            // SAFETY: the source is a whole page, and the kernel only fills a page that is missing.
            let copied = unsafe { self.uffd.copy(content.as_ptr().cast(), address, PAGE, true) };
            let Err(cause) = copied.map_err(cause_of) else { return Ok(true) };
            match cause.raw_os_error() {
                Some(libc::EAGAIN) => {}
                Some(libc::EEXIST | libc::ENOENT) => {
                    return self
                        .uffd
                        .wake(address, PAGE)
                        .map(|()| false)
                        .map_err(uffd_error("wake a thread"));
                }
                _ => return Err(Error::Memory("copy a page into guest memory", cause)),
            }
        }
    }
}

fn uffd_error(action: &'static str) -> impl Fn(userfaultfd::Error) -> Error {
    move |error| Error::Memory(action, cause_of(error))
}

fn cause_of(error: userfaultfd::Error) -> io::Error {
    use userfaultfd::Error::{CopyFailed, OpenDevUserfaultfd, PartiallyCopied, SystemError};
    match error {
        CopyFailed(errno) | SystemError(errno) => io::Error::from_raw_os_error(errno as i32),
        PartiallyCopied(_) => io::Error::from_raw_os_error(libc::EAGAIN),
        OpenDevUserfaultfd(cause) => io::Error::new(cause.kind(), format!("/dev/userfaultfd: {cause}")),
        other => io::Error::other(other),
    }
}
