//! Saving a VM. Its changes are copied while it is paused, and sent to the supervisor once it runs again.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use thawbox_pager::PageBuffer;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::monitor::{Answer, Space};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::{ChangeSink, Page};

use crate::error::{Error, HostContext};
use crate::vm::Vm;

/// The changes that have been copied and not sent.
pub struct Capture<'a> {
    /// Where they go if the buffer fills up.
    control: &'a Channel,
    space: Space,
    runs: Vec<Run>,
    /// The content of the runs that are not zeros, end to end.
    buffer: PageBuffer,
    used: usize,
}

struct Run {
    space: Space,
    pages: Range<u64>,
    is_zero: bool,
}

impl<'a> Capture<'a> {
    /// Copies how `vm` has changed, and sends its state. Its vCPUs must be paused, and its devices idle.
    pub fn new(vm: &Vm, control: &'a Channel, buffer_pages: u64, with_memory: bool) -> Result<Self, Error> {
        let state = vm.save()?;
        let buffer = PageBuffer::new(buffer_pages)?;
        let mut capture = Self { control, space: Space::Memory, runs: Vec::new(), buffer, used: 0 };
        if with_memory {
            #[expect(unsafe_code, reason = "reads guest memory in place")]
            // SAFETY: the vCPUs are paused, and devices run only on this thread and on theirs.
            unsafe { vm.space.ram.save(&mut capture) }?;
        }
        capture.space = Space::Disk;
        vm.devices.disk().save(&mut capture).host("send the guest's disk")?;
        message::send(&mut { control }, &Answer::State(state.into())).host("send the guest's state")?;
        Ok(capture)
    }

    /// Sends what has been copied, and empties the buffer.
    pub fn send(&mut self, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(2 * CHUNK, output);
        let mut content = &self.buffer[..std::mem::take(&mut self.used)];
        for Run { space, pages, is_zero } in self.runs.drain(..) {
            let (own, rest) = content.split_at(if is_zero { 0 } else { (pages.end - pages.start) as usize });
            message::send(
                &mut output,
                &if is_zero { Answer::Zeros(space, pages) } else { Answer::Pages(space, pages) },
            )?;
            output.write_all(own.as_flattened())?;
            content = rest;
        }
        output.flush()
    }

    fn note(&mut self, pages: Range<u64>, is_zero: bool) {
        match self.runs.last_mut() {
            Some(last)
                if (last.space, last.pages.end, last.is_zero) == (self.space, pages.start, is_zero) =>
            {
                last.pages.end = pages.end;
            }
            _ => self.runs.push(Run { space: self.space, pages, is_zero }),
        }
    }
}

impl ChangeSink for Capture<'_> {
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()> {
        if self.used == self.buffer.len() {
            self.send(self.control)?;
        }
        self.buffer[self.used] = *content;
        self.used += 1;
        self.note(number..number + 1, false);
        Ok(())
    }

    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()> {
        self.note(pages, true);
        Ok(())
    }
}
