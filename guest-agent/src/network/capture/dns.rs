//! Answers look-ups with made-up addresses, by which a connection's name is known later.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use thawbox_protocol::lock;

const FIRST: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// After this many names, the oldest loses its address.
const MAX_NAMES: usize = 16_384;
/// The policy may change.
const TTL_SECONDS: u32 = 1;

#[derive(Default)]
pub struct FakeAddresses {
    names: HashMap<Ipv4Addr, String>,
    addresses: HashMap<String, Ipv4Addr>,
    count: usize,
}

impl FakeAddresses {
    pub fn name_of(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        self.names.get(&address).cloned()
    }

    fn address_of(&mut self, name: String) -> Ipv4Addr {
        if let Some(address) = self.addresses.get(&name) {
            return *address;
        }
        let address = Ipv4Addr::from_bits(FIRST.to_bits() + (self.count % MAX_NAMES) as u32);
        self.count += 1;
        self.names.insert(address, name.clone()).and_then(|old| self.addresses.remove(&old));
        self.addresses.insert(name, address);
        address
    }
}

/// A name has one IPv4 address if it `is_allowed`, and never any other record.
pub fn answer(
    query: &[u8],
    names: &Mutex<FakeAddresses>,
    is_allowed: impl FnOnce(&str) -> bool,
) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok()?;
    let question = query.questions.first()?.clone();
    let mut answer = Packet::new_reply(query.id());
    answer.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    if question.qtype == QTYPE::TYPE(TYPE::A) {
        let name = question.qname.to_string().to_ascii_lowercase();
        if is_allowed(&name) {
            let address = RData::A(lock(names).address_of(name).into());
            answer.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, address));
        } else {
            *answer.rcode_mut() = RCODE::NameError;
        }
    }
    answer.questions.push(question);
    answer.build_bytes_vec().ok()
}
