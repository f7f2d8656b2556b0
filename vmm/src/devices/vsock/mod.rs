//! virtio-vsock (section 5.10 of the virtio 1.2 specification). Each connection is a channel of the mux,
//! so the host needs no socket of any kind.

mod connection;
mod packet;
#[cfg(any(test, fuzzing))]
pub mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::task::{Context, Poll};

use connection::Connection;
use packet::*;
use serde::{Deserialize, Serialize};
use thawbox_protocol::message::CHUNK;
use thawbox_protocol::monitor::FIRST_RESERVED_PORT;
use thawbox_protocol::mux::Mux;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_queue::Writer;
use zerocopy::IntoBytes;

use super::virtio::{Device, DeviceInfo, Queue, QueueError, Request};
use crate::error::Error;
use crate::log;

const MAX_CONNECTIONS: usize = 1024;
/// Further resets are dropped. Only a guest that sends nonsense and reads nothing gets this far.
const MAX_RESETS: usize = 4 * MAX_CONNECTIONS;
/// The host's ends are numbered from here, clear of the ports on which it listens.
const FIRST_HOST_PORT: u32 = 1 << 30;

pub struct Vsock {
    mux: Mux,
    connections: BTreeMap<Ports, Connection>,
    /// Connections that are over for the guest, whose last bytes the supervisor has yet to take.
    draining: Vec<Connection>,
    resets: VecDeque<Ports>,
    opened: u32,
}

/// A restored copy has none of the original's connections, so all that it needs is to reset them.
#[derive(Serialize, Deserialize)]
struct VsockState {
    resets: Vec<Ports>,
    opened: u32,
}

impl Vsock {
    pub fn new(mux: Mux) -> Self {
        Self { mux, connections: BTreeMap::new(), draining: Vec::new(), resets: VecDeque::new(), opened: 0 }
    }

    /// Whether another connection fits. It logs a refusal.
    fn check_room(&self) -> bool {
        let has_room = self.connections.len() + self.draining.len() < MAX_CONNECTIONS;
        if !has_room {
            log::warn(format_args!("refused a vsock connection: all {MAX_CONNECTIONS} are in use"));
        }
        has_room
    }

    fn accept_from_host(&mut self, context: &Context) {
        while let Poll::Ready(Some((guest, channel))) = self.mux.poll_accept(context) {
            self.opened = self.opened.wrapping_add(1);
            let ports = Ports { host: FIRST_HOST_PORT + self.opened % FIRST_HOST_PORT, guest };
            if self.check_room() {
                self.connections.entry(ports).or_insert(Connection::new(channel, REQUEST));
            }
        }
    }

    fn receive(&mut self, request: &Request) -> Result<(), QueueError> {
        let mut input = request.reader()?;
        let mut header = Header::default();
        let is_ours = input.read_exact(header.as_mut_bytes()).is_ok()
            && (header.source_cid.get(), header.destination_cid.get()) == (GUEST_CID, HOST_CID);
        if !is_ours {
            return Ok(());
        }
        let ports = Ports { host: header.destination_port.get(), guest: header.source_port.get() };
        let is_stream = header.kind.get() == STREAM;
        let operation = header.operation.get();
        if is_stream && operation == REQUEST && !self.connections.contains_key(&ports) {
            self.accept_from_guest(ports);
        }
        let connection = self.connections.get_mut(&ports);
        if !connection.is_some_and(|connection| is_stream && connection.receive(&header, input)) {
            self.draining.extend(self.connections.remove(&ports));
            if operation != RESET && self.resets.len() < MAX_RESETS {
                self.resets.push_back(ports);
            }
        }
        Ok(())
    }

    fn accept_from_guest(&mut self, ports: Ports) {
        if ports.host < FIRST_RESERVED_PORT
            && self.check_room()
            && let Ok(channel) = self.mux.open(ports.host)
        {
            self.connections.insert(ports, Connection::new(channel, RESPONSE));
        }
    }

    /// Fills the guest's buffers, a chunk from each connection in turn, until either runs out.
    fn send(&mut self, queue: &mut Queue, context: &Context) -> Result<(), QueueError> {
        while let Some(&ports) = self.resets.front() {
            let Some(buffer) = queue.take()? else { return Ok(()) };
            let written = write_packet(buffer.writer()?, Header::to_guest(ports, RESET), &[])?;
            queue.complete(buffer, written)?;
            self.resets.pop_front();
        }
        let mut turns: VecDeque<Ports> = self.connections.keys().copied().collect();
        let mut payload = Vec::new();
        while let Some(ports) = turns.pop_front() {
            let Some(connection) = self.connections.get_mut(&ports) else { continue };
            let Some((operation, waiting)) = connection.next(context) else { continue };
            let wanted = waiting.min(CHUNK);
            let mut buffers = Vec::new();
            let mut length = 0;
            while (buffers.is_empty() || length < wanted)
                && let Some(buffer) = queue.take()?
            {
                let output = buffer.writer()?;
                let room = output.available_bytes().checked_sub(HEADER_BYTES).ok_or(QueueError::Buffers)?;
                let part = length..wanted.min(length.saturating_add(room));
                length = part.end;
                buffers.push((output, buffer, part));
            }
            if buffers.is_empty() {
                break;
            }
            payload.resize(length, 0);
            let header = connection.packet(ports, operation, &mut payload).or(Err(QueueError::Buffers))?;
            for (output, buffer, part) in buffers {
                queue.complete(buffer, write_packet(output, header, &payload[part])?)?;
            }
            match operation {
                RESET => drop(self.connections.remove(&ports)),
                _ => turns.push_back(ports),
            }
        }
        Ok(())
    }
}

/// Writes a packet, and returns its size.
fn write_packet(mut output: Writer, header: Header, data: &[u8]) -> Result<usize, QueueError> {
    let header = Header { length: (data.len() as u32).into(), ..header };
    output.write_all(header.as_bytes()).and_then(|()| output.write_all(data)).or(Err(QueueError::Buffers))?;
    Ok(output.bytes_written())
}

impl Device for Vsock {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: VIRTIO_ID_VSOCK, features: 0, queues: 3 }
    }

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn serve(&mut self, queues: &mut [Queue], context: &Context) -> Result<(), QueueError> {
        let [to_guest, from_guest, _events] = queues else { return Err(QueueError::Layout) };
        while let Some(request) = from_guest.take()? {
            self.receive(&request)?;
            from_guest.complete(request, 0)?;
        }
        self.draining.retain_mut(|connection| connection.drain(context).is_pending());
        for connection in self.connections.values_mut() {
            let _ = connection.flush(context);
        }
        self.accept_from_host(context);
        self.send(to_guest, context)
    }

    fn reset(&mut self) {
        *self = Self::new(self.mux.clone());
    }

    fn save(&self) -> Vec<u8> {
        let Self { mux: _, connections, draining: _, resets, opened } = self;
        let resets = resets.iter().chain(connections.keys()).copied().collect();
        postcard::to_stdvec(&VsockState { resets, opened: *opened }).expect("plain data always encodes")
    }

    fn restore(&mut self, state: &[u8]) -> Result<(), Error> {
        let VsockState { mut resets, opened } =
            postcard::from_bytes(state).or(Err(Error::BadState("vsock")))?;
        resets.truncate(MAX_RESETS + MAX_CONNECTIONS);
        self.resets = resets.into();
        self.opened = opened;
        Ok(())
    }
}
