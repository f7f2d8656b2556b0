//! virtio-fs (section 5.11 of the virtio 1.2 specification), which carries requests to the file server.

#[cfg(any(test, fuzzing))]
pub mod tests;
mod worker;

use std::io::{Read, Write};
use std::mem;
use std::task::Context;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::{Usage, VolumeSpec};
use thawbox_protocol::mux::Channel;
use thawbox_protocol::virtiofs::TAG;
use thawbox_virtiofs::{MAX_PENDING, MAX_REQUEST, Outcome, Server};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use worker::Worker;

use super::virtio::{Device, DeviceInfo, PendingRequest, Queue, QueueError};
use crate::error::{Error, HostContext};

const TAG_BYTES: usize = 36;

pub struct Fs {
    server: Server,
    waiting: Vec<(PendingRequest, Vec<u8>)>,
    worker: Option<Worker>,
    input: Vec<u8>,
    output: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct FsState {
    #[serde(with = "serde_bytes")]
    server: Vec<u8>,
    waiting: Vec<(PendingRequest, Vec<u8>)>,
}

impl Fs {
    pub fn new(volumes: &[VolumeSpec]) -> Result<Self, Error> {
        let server = Server::new(volumes)?;
        Ok(Self { server, waiting: Vec::new(), worker: None, input: Vec::new(), output: Vec::new() })
    }

    /// For how much longer, by its own clock, the guest of a saved device may use what it has cached.
    pub fn cache_timeout(state: &[u8]) -> Duration {
        let state = postcard::from_bytes::<FsState>(state);
        state.map_or(Duration::ZERO, |state| thawbox_virtiofs::cache_timeout(&state.server))
    }

    fn serve_queue(&mut self, queue: &mut Queue, may_wait: bool) -> Result<(), QueueError> {
        while let Some(request) = queue.take()? {
            let mut reader = request.reader()?;
            if reader.available_bytes() > MAX_REQUEST {
                return Err(QueueError::Buffers);
            }
            self.input.resize(reader.available_bytes(), 0);
            reader.read_exact(&mut self.input).or(Err(QueueError::Buffers))?;
            match self.server.serve(&self.input, &mut self.output) {
                Outcome::NoReply => queue.complete(request, 0)?,
                Outcome::Reply => {
                    // A driver that leaves too little room gets as much as fits.
                    let written = request.writer()?.write(&self.output).or(Err(QueueError::Buffers))?;
                    queue.complete(request, written)?;
                }
                Outcome::Wait(again) if may_wait && self.waiting.len() < MAX_PENDING => {
                    self.waiting.push((request.into_pending(), again));
                }
                Outcome::Wait(_) => return Err(QueueError::CannotWait),
            }
        }
        Ok(())
    }

    fn retry(&mut self, queue: &mut Queue) -> Result<(), QueueError> {
        for (pending, request) in mem::take(&mut self.waiting) {
            match self.server.serve(&request, &mut self.output) {
                Outcome::Wait(again) => self.waiting.push((pending, again)),
                Outcome::Reply => queue.answer(pending, &self.output)?,
                Outcome::NoReply => queue.answer(pending, &[])?,
            }
        }
        Ok(())
    }

    /// Reports the guest's activity on `channel`, and starts the thread that a jailed monitor could not start later.
    pub fn start(&mut self, channel: Channel) -> Result<(), Error> {
        self.server.report_to(channel);
        if self.server.has_volumes() {
            self.worker = Some(Worker::start().host("start a thread")?.keep_thread());
        }
        Ok(())
    }

    fn submit_slow_work(&mut self, context: &Context) -> Result<(), QueueError> {
        let syncs = self.server.take_syncs();
        if !syncs.is_empty() || self.server.waits_for_lock() {
            let worker = self.worker.take().map_or_else(Worker::start, Ok).or(Err(QueueError::CannotWait))?;
            self.worker.insert(worker).submit(syncs, self.server.waits_for_lock(), context.waker());
        }
        Ok(())
    }
}

impl Device for Fs {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: VIRTIO_ID_FS, features: 0, queues: 2 }
    }

    /// The tag, and the number of queues for requests.
    fn config(&self) -> Vec<u8> {
        [TAG.as_bytes(), &[0; TAG_BYTES - TAG.len()], &1_u32.to_le_bytes()].concat()
    }

    fn serve(&mut self, queues: &mut [Queue], context: &Context) -> Result<(), QueueError> {
        let [urgent, requests] = queues else { return Err(QueueError::Layout) };
        self.serve_queue(urgent, false)?;
        self.serve_queue(requests, true)?;
        self.retry(requests)?;
        self.submit_slow_work(context)
    }

    fn measure(&mut self, usage: &mut Usage) {
        usage.volume_io = self.server.io_bytes();
        usage.quotas = self.server.quotas();
    }

    fn reset(&mut self) {
        self.waiting.clear();
        self.server.reset();
    }

    fn save(&self) -> Vec<u8> {
        let Self { server, waiting, worker: _, input: _, output: _ } = self;
        postcard::to_stdvec(&FsState { server: server.save(), waiting: waiting.clone() })
            .expect("plain data always encodes")
    }

    fn restore(&mut self, state: &[u8]) -> Result<(), Error> {
        let invalid = || Error::BadState("volumes");
        let FsState { server, waiting } = postcard::from_bytes(state).map_err(|_| invalid())?;
        if waiting.len() > MAX_PENDING {
            return Err(invalid());
        }
        self.waiting = waiting;
        self.server.restore(&server).map_err(|_| invalid())
    }
}
