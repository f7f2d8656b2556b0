//! virtio-fs (section 5.11 of the virtio 1.2 specification), which carries requests to the file server.

mod alarm;
#[cfg(any(test, fuzzing))]
pub mod tests;

use std::io::{Read, Write};
use std::mem;
use std::task::Context;

use alarm::Alarm;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};
use thawbox_protocol::link::Channel;
use thawbox_protocol::monitor::{Share, Usage};
use thawbox_protocol::shares::TAG;
use thawbox_shares::{MAX_REQUEST, MAX_WAITING, Outcome, Server};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::virtio::{Broken, Device, Identity, Queue, Receipt};
use crate::error::{Error, HostContext};

const TAG_BYTES: usize = 36;
/// A request that waits is short.
const MAX_WAITING_BYTES: usize = 256;

pub struct Fs {
    server: Server,
    waiting: Vec<(Receipt, Vec<u8>)>,
    alarm: Option<Alarm>,
    input: Vec<u8>,
    output: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct FsState {
    #[serde(with = "serde_bytes")]
    server: Vec<u8>,
    waiting: Vec<(Receipt, Vec<u8>)>,
}

impl Fs {
    pub fn new(shares: &[Share]) -> Result<Self, Error> {
        if !shares.is_empty() {
            // The guest has applied its own umask. With fewer descriptors, it can only have fewer files open.
            umask(Mode::empty());
            let maximum = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
            // With this, root's writes would leave a file setuid. Requests are served on this thread.
            let mut own = capabilities(None).host("read the monitor's capabilities")?;
            own.effective.remove(CapabilitySet::FSETID);
            set_capabilities(None, own).host("drop a capability")?;
        }
        let server = Server::new(shares)?;
        Ok(Self { server, waiting: Vec::new(), alarm: None, input: Vec::new(), output: Vec::new() })
    }

    fn serve_queue(&mut self, queue: &mut Queue, may_wait: bool) -> Result<(), Broken> {
        while let Some(request) = queue.take()? {
            let mut reader = request.reader()?;
            self.input.resize(
                Some(reader.available_bytes()).filter(|bytes| *bytes <= MAX_REQUEST).ok_or(Broken)?,
                0,
            );
            reader.read_exact(&mut self.input).or(Err(Broken))?;
            match self.server.serve(&self.input, &mut self.output) {
                Outcome::Silence => queue.complete(request, 0)?,
                Outcome::Reply => {
                    // A driver that leaves too little room gets as much as fits.
                    let written = request.writer()?.write(&self.output).or(Err(Broken))?;
                    queue.complete(request, written)?;
                }
                Outcome::Wait
                    if may_wait
                        && self.waiting.len() <= MAX_WAITING
                        && self.input.len() <= MAX_WAITING_BYTES =>
                {
                    self.waiting.push((request.into_receipt(), self.input.clone()));
                }
                Outcome::Wait => return Err(Broken),
            }
        }
        Ok(())
    }

    fn retry(&mut self, queue: &mut Queue) -> Result<(), Broken> {
        for (receipt, request) in mem::take(&mut self.waiting) {
            match self.server.serve(&request, &mut self.output) {
                Outcome::Wait => self.waiting.push((receipt, request)),
                Outcome::Reply => queue.answer(receipt, &self.output)?,
                Outcome::Silence => queue.answer(receipt, &[])?,
            }
        }
        Ok(())
    }

    /// Reports the guest's activity on `channel`, and starts the thread that a jailed monitor could not start later.
    pub fn attend(&mut self, channel: Channel) -> Result<(), Error> {
        self.server.report_to(channel);
        self.alarm = self
            .server
            .has_shares()
            .then(Alarm::start)
            .transpose()
            .host("start a thread")?
            .map(Alarm::lasting);
        Ok(())
    }

    fn set_alarm(&mut self, context: &Context) -> Result<(), Broken> {
        let alarm = self.alarm.take().map_or_else(Alarm::start, Ok).or(Err(Broken))?;
        self.alarm.insert(alarm).set(context.waker());
        Ok(())
    }
}

impl Device for Fs {
    fn identity(&self) -> Identity {
        Identity { id: VIRTIO_ID_FS, features: 0, queues: 2 }
    }

    /// The tag, and the number of queues for requests.
    fn config(&self) -> Vec<u8> {
        [TAG.as_bytes(), &[0; TAG_BYTES - TAG.len()], &1_u32.to_le_bytes()].concat()
    }

    fn serve(&mut self, queues: &mut [Queue], context: &Context) -> Result<(), Broken> {
        let [urgent, requests] = queues else { return Err(Broken) };
        self.serve_queue(urgent, false)?;
        self.serve_queue(requests, true)?;
        self.retry(requests)?;
        if self.server.is_waiting() { self.set_alarm(context) } else { Ok(()) }
    }

    fn measure(&mut self, usage: &mut Usage) {
        (usage.share_io, usage.quotas) = (self.server.moved(), self.server.quotas());
    }

    fn reset(&mut self) {
        self.waiting.clear();
        self.server.reset();
    }

    fn save(&self) -> Vec<u8> {
        let Self { server, waiting, alarm: _, input: _, output: _ } = self;
        postcard::to_stdvec(&FsState { server: server.save(), waiting: waiting.clone() })
            .expect("plain data always encodes")
    }

    fn restore(&mut self, state: &[u8]) -> Result<(), Error> {
        let invalid = || Error::BadState("shares");
        let FsState { server, waiting } = postcard::from_bytes(state).map_err(|_| invalid())?;
        self.waiting =
            Some(waiting).filter(|waiting| waiting.len() <= MAX_WAITING + 1).ok_or_else(invalid)?;
        self.server.restore(&server).map_err(|_| invalid())
    }
}
