//! Answers look-ups with made-up addresses, by which a connection's name is known later.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use thawbox_protocol::lock;

/// Fetch tools refuse a name whose address is in any special range, so these have to be public ones. 28.0.0.0/8 is
/// allocated, but serves nothing on the internet.
const FIRST: Ipv4Addr = Ipv4Addr::new(28, 19, 0, 1);
/// That of the guest's own name, as on Debian.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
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
    /// The name or the address that a connection to `address` is for. A made-up address that no name has leads nowhere.
    pub fn destination_of(&self, address: IpAddr) -> Option<String> {
        match address {
            IpAddr::V4(address) if (address.to_bits().wrapping_sub(FIRST.to_bits()) as usize) < MAX_NAMES => {
                self.names.get(&address).cloned()
            }
            address => Some(address.to_string()),
        }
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

/// A name has one IPv4 address if it is the guest's own or `is_allowed`, and never any other record.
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
        let address = if name.as_bytes().eq_ignore_ascii_case(rustix::system::uname().nodename().to_bytes()) {
            Some(OWN_ADDRESS)
        } else {
            is_allowed(&name).then(|| lock(names).address_of(name))
        };
        if let Some(address) = address {
            let record = RData::A(address.into());
            answer.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, record));
        } else {
            *answer.rcode_mut() = RCODE::NameError;
        }
    }
    answer.questions.push(question);
    answer.build_bytes_vec().ok()
}
