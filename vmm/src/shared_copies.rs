//! The jobs on shared copies of memory, and the channel on which their pages arrive.

use std::io::{self, Read, Write};

use thawbox_pager::{Filler, SharedCopies};
use thawbox_protocol::message;
use thawbox_protocol::monitor::{Answer, Command, MemoryPlan, PAGE_PORT};
use thawbox_protocol::mux::{Channel, Mux};

use crate::error::{Error, HostContext};
use crate::supervisor::SupervisorLink;

pub fn shared_copies() -> Result<SharedCopies, Error> {
    Ok(SharedCopies::new(thawbox_store::shared_memory_folder()?.join("copies")))
}

/// Serves [`Command::Fill`] until stdin ends.
pub fn fill(plan: MemoryPlan, supervisor: &SupervisorLink) -> Result<(), Error> {
    supervisor.start_reader()?;
    let mut filler = Filler { copies: shared_copies()?, plan, source: PageChannel::new(&supervisor.mux) };
    loop {
        supervisor.answer(&Answer::Done)?;
        match message::receive(&mut &supervisor.control).host("read a command")? {
            Command::Fill(blocks) => filler.fill(&blocks)?,
            command => return Err(Error::Bug(format!("{command:?} needs a VM"))),
        }
    }
}

/// It is opened on its first use, which most starts never come to.
///
/// A fault waits for an answer on it, so no thread may touch guest memory while it is inside the mux.
pub struct PageChannel {
    mux: Mux,
    channel: Option<Channel>,
}

impl PageChannel {
    pub fn new(mux: &Mux) -> Self {
        Self { mux: mux.clone(), channel: None }
    }

    fn open(&mut self) -> io::Result<&Channel> {
        let channel = self.channel.take().map_or_else(|| self.mux.open(PAGE_PORT), Ok)?;
        Ok(self.channel.insert(channel))
    }
}

impl Read for PageChannel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.open()?.read(buffer)
    }
}

impl Write for PageChannel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.open()?.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
