//! Raw FUSE requests against scratch folders, as a faulty or hostile kernel would send them.

mod activity;
mod caching;
mod confinement;
mod durability;
mod garbage;
mod locks;
mod ownership;
mod privileges;
mod quota;
mod rules;
mod saving;
mod scale;

use std::collections::VecDeque;

use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::fuse::{Client, Connection};
use thawbox_virtiofs::{Outcome, Server};

type Guest = Client<Direct>;

/// Calls the server with no device in between.
struct Direct {
    server: Server,
    replies: VecDeque<Vec<u8>>,
}

impl From<Server> for Direct {
    fn from(server: Server) -> Self {
        Self { server, replies: VecDeque::new() }
    }
}

impl Connection for Direct {
    fn open(volumes: &[VolumeSpec]) -> Self {
        Server::new(volumes).unwrap().into()
    }

    fn fork(&self, volumes: &[VolumeSpec]) -> Self {
        let mut copy = Self::open(volumes);
        copy.server.restore(&self.server.save()).unwrap();
        copy
    }

    fn submit(&mut self, request: &[u8]) {
        let mut reply = Vec::new();
        match self.server.serve(request, &mut reply) {
            Outcome::Reply => self.replies.push_back(reply),
            Outcome::NoReply => {}
            Outcome::Wait(again) => {
                let sync = self.server.take_syncs().pop();
                sync.expect("the device repeats requests for locks, so they belong in its tests").run();
                self.submit(&again);
            }
        }
    }

    fn next_reply(&mut self) -> Option<Vec<u8>> {
        self.replies.pop_front()
    }
}
