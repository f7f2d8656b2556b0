//! The connections that have been captured. Each has a number, which is its port as the listener sees it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use crate::network::socket_state::Endpoints;

/// A flow is kept after its end, for its last packets, until its number comes round again.
const NUMBERS: u16 = 16_384;

#[derive(Default)]
pub struct Flows {
    flows: HashMap<u16, Flow>,
    numbers: HashMap<Endpoints, u16>,
    last_number: u16,
}

struct Flow {
    /// The client, and the server that it is connecting to.
    ends: Endpoints,
    /// The first sequence number, which tells a repeated SYN from a new connection between the same ends.
    syn_sequence: u32,
    state: State,
}

enum State {
    Connecting,
    /// The host has connected, and the listener has yet to accept.
    Granted(OwnedFd),
    /// Its relay holds the other end of this.
    Claimed(Weak<()>),
}

/// What to do with a client's packet.
pub enum Step {
    Pass(u16),
    Ask(u16),
    Wait,
    Refuse,
}

impl Flows {
    /// `syn_sequence` is the packet's sequence number, if it is a SYN.
    pub fn step(&mut self, ends: Endpoints, syn_sequence: Option<u32>) -> Step {
        let known = self.numbers.get(&ends).and_then(|number| Some((*number, self.flows.get(number)?)));
        let same =
            known.filter(|(_, flow)| syn_sequence.is_none_or(|sequence| sequence == flow.syn_sequence));
        match (same, syn_sequence) {
            (Some((_, Flow { state: State::Connecting, .. })), _) => Step::Wait,
            (Some((number, _)), _) => Step::Pass(number),
            (None, Some(syn_sequence)) => self
                .add(Flow { ends, syn_sequence, state: State::Connecting })
                .map_or(Step::Refuse, Step::Ask),
            (None, None) => Step::Refuse,
        }
    }

    pub fn ends(&self, number: u16) -> Option<Endpoints> {
        self.flows.get(&number).map(|flow| flow.ends)
    }

    /// Takes the host's answer.
    pub fn record_answer(&mut self, number: u16, host: Option<OwnedFd>) {
        match (self.flows.get_mut(&number), host) {
            (Some(flow), Some(host)) => flow.state = State::Granted(host),
            _ => self.remove(number),
        }
    }

    /// The connection to the host, and what keeps the number from being used again.
    pub fn claim(&mut self, number: u16) -> Option<(OwnedFd, Arc<()>)> {
        let flow = self.flows.get_mut(&number)?;
        let in_use = Arc::new(());
        match std::mem::replace(&mut flow.state, State::Claimed(Arc::downgrade(&in_use))) {
            State::Granted(host) => Some((host, in_use)),
            other => {
                flow.state = other;
                None
            }
        }
    }

    /// For a client that has given up before its connection was complete.
    pub fn abandon(&mut self, number: u16) {
        drop(self.claim(number));
    }

    fn add(&mut self, flow: Flow) -> Option<u16> {
        let is_free = |number: &u16| match self.flows.get(number).map(|flow| &flow.state) {
            Some(State::Connecting) => false,
            Some(State::Claimed(in_use)) => in_use.strong_count() == 0,
            Some(State::Granted(_)) | None => true,
        };
        let number = (0..NUMBERS).map(|step| (self.last_number + step) % NUMBERS + 1).find(is_free)?;
        self.remove(number);
        self.last_number = number;
        self.numbers.insert(flow.ends, number);
        self.flows.insert(number, flow);
        Some(number)
    }

    fn remove(&mut self, number: u16) {
        if let Some(flow) =
            self.flows.remove(&number).filter(|flow| self.numbers.get(&flow.ends) == Some(&number))
        {
            self.numbers.remove(&flow.ends);
        }
    }
}
