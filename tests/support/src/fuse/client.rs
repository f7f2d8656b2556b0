//! Sends requests, and matches replies to them.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;

use super::{INIT, Reply, message, pair, word};

const OUT_HEADER: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

/// A file server, and the transport to it.
pub trait Connection: Sized {
    fn open(volumes: &[VolumeSpec]) -> Self;
    /// A server with `volumes` that is restored from this one's saved state.
    fn fork(&self, volumes: &[VolumeSpec]) -> Self;
    fn submit(&mut self, request: &[u8]);
    /// The next reply that has arrived, with its header.
    fn next_reply(&mut self) -> Option<Vec<u8>>;
}

pub struct Client<C> {
    pub connection: C,
    /// The user and the group that make requests.
    pub user: (u32, u32),
    unique: u64,
    /// Replies that have not been claimed, by request.
    arrived: BTreeMap<u64, Reply>,
}

impl<C: Connection> Client<C> {
    pub fn start(volumes: &[VolumeSpec]) -> Self {
        Self::of(C::open(volumes))
    }

    pub fn of(connection: C) -> Self {
        let mut client = Self { connection, user: (0, 0), unique: 0, arrived: BTreeMap::new() };
        client.ask(INIT, 0, &[pair(7, 39), pair(0, u32::MAX), u32::MAX.into()], &[]).unwrap();
        client
    }

    /// A client with one volume, and the node of that.
    pub fn mount(volume: VolumeSpec) -> (Self, u64) {
        let mut client = Self::start(std::slice::from_ref(&volume));
        let root = client.find(&volume.name);
        (client, root)
    }

    /// A copy that is restored from this one's saved state.
    pub fn fork(&self, volumes: &[VolumeSpec]) -> Self {
        let connection = self.connection.fork(volumes);
        Self { connection, user: self.user, unique: self.unique, arrived: self.arrived.clone() }
    }

    /// Makes a request, and returns its number.
    pub fn send(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> u64 {
        self.unique += 2;
        let mut request = message(opcode, self.unique, node, words, texts);
        request[24..32].copy_from_slice(&pair(self.user.0, self.user.1).to_le_bytes());
        self.connection.submit(&request);
        self.unique
    }

    /// The reply to a request, if it has come.
    pub fn poll(&mut self, request: u64) -> Option<Reply> {
        while let Some(bytes) = self.connection.next_reply() {
            let first = word(&bytes, 0);
            assert_eq!(first as u32 as usize, bytes.len());
            let reply = match (first >> 32) as i32 {
                0 => Ok(bytes[OUT_HEADER..].to_vec()),
                error => Err(Errno::from_raw_os_error(-error)),
            };
            self.arrived.insert(word(&bytes, 8), reply);
        }
        self.arrived.remove(&request)
    }

    /// Makes no request meanwhile, so the device has to wake itself.
    pub fn wait(&mut self, request: u64) -> Reply {
        let began = Instant::now();
        loop {
            if let Some(reply) = self.poll(request) {
                return reply;
            }
            assert!(began.elapsed() < TIMEOUT, "request {request} was never answered");
            thread::yield_now();
        }
    }

    /// Makes a request that must be answered at once.
    pub fn ask(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> Reply {
        let request = self.send(opcode, node, words, texts);
        self.poll(request).expect("the request does not wait")
    }
}
