//! IP packets: what they are, new addresses for them, and answers to them.

use std::net::{IpAddr, SocketAddr};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket,
    TransportSlice,
};

const TTL: u8 = 64;
/// How much of a packet an ICMP error quotes.
const QUOTED: usize = 512;
const UDP_HEADER: usize = 8;

#[derive(Clone, Copy)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub content: Content,
    /// Where its TCP or UDP header begins.
    offset: usize,
}

#[derive(Clone, Copy)]
pub enum Content {
    Tcp {
        /// Its sequence number, if it opens a connection.
        syn_sequence: Option<u32>,
        acknowledged: u32,
        is_reset: bool,
    },
    Udp,
    /// A ping.
    Echo,
}

impl Packet {
    /// `None` for anything but TCP, UDP and pings to a single address.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to, inner): (IpAddr, IpAddr, _) = match packet.net? {
            NetSlice::Ipv4(ip) => {
                (ip.header().source().into(), ip.header().destination().into(), ip.payload().payload.len())
            }
            NetSlice::Ipv6(ip) => {
                (ip.header().source().into(), ip.header().destination().into(), ip.payload().payload.len())
            }
            NetSlice::Arp(_) => return None,
        };
        let (from_port, to_port, content) = match packet.transport.filter(|_| !to.is_multicast())? {
            TransportSlice::Tcp(tcp) => {
                let syn_sequence = (tcp.syn() && !tcp.ack()).then(|| tcp.sequence_number());
                let content = Content::Tcp {
                    syn_sequence,
                    acknowledged: tcp.acknowledgment_number(),
                    is_reset: tcp.rst(),
                };
                (tcp.source_port(), tcp.destination_port(), content)
            }
            TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port(), Content::Udp),
            TransportSlice::Icmpv4(icmp) if matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)) => {
                (0, 0, Content::Echo)
            }
            TransportSlice::Icmpv6(icmp) if matches!(icmp.icmp_type(), Icmpv6Type::EchoRequest(_)) => {
                (0, 0, Content::Echo)
            }
            _ => return None,
        };
        Some(Self {
            from: (from, from_port).into(),
            to: (to, to_port).into(),
            content,
            offset: bytes.len() - inner,
        })
    }

    /// The payload of a UDP packet.
    pub fn payload<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.offset + UDP_HEADER..]
    }

    /// Gives a TCP packet other ends of the same family. Checksums are adjusted as in RFC 1624, without a pass
    /// over the data.
    pub fn readdress<'a>(&self, bytes: &'a mut [u8], from: SocketAddr, to: SocketAddr) -> &'a [u8] {
        let header_sum = from.is_ipv4().then_some(10);
        let tcp_sum = self.offset + 16;
        let (place, addresses) = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => (12, [from.octets(), to.octets()].concat()),
            (IpAddr::V6(from), IpAddr::V6(to)) => (8, [from.octets(), to.octets()].concat()),
            _ => return &[],
        };
        overwrite(bytes, place, &addresses, [header_sum, Some(tcp_sum)]);
        overwrite(
            bytes,
            self.offset,
            [from.port(), to.port()].map(u16::to_be_bytes).as_flattened(),
            [None, Some(tcp_sum)],
        );
        bytes
    }

    /// The answer to a UDP packet.
    pub fn udp_reply(&self, payload: &[u8]) -> Vec<u8> {
        let mut answer = Vec::new();
        let _ = self.reply_builder().udp(self.to.port(), self.from.port()).write(&mut answer, payload);
        answer
    }

    /// A TCP reset or an ICMP error for the sender. It is empty if this packet is a reset.
    pub fn rejection(&self, bytes: &[u8]) -> Vec<u8> {
        let mut answer = Vec::new();
        let quoted = &bytes[..bytes.len().min(QUOTED)];
        let reset = |sequence| self.reply_builder().tcp(self.to.port(), self.from.port(), sequence, 0).rst();
        let _ = match self.content {
            Content::Tcp { is_reset: true, .. } => Ok(()),
            Content::Tcp { syn_sequence: Some(first), .. } => {
                reset(0).ack(first.wrapping_add(1)).write(&mut answer, &[])
            }
            Content::Tcp { acknowledged, .. } => reset(acknowledged).write(&mut answer, &[]),
            _ if self.to.is_ipv4() => {
                let kind = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited);
                self.reply_builder().icmpv4(kind).write(&mut answer, quoted)
            }
            _ => self
                .reply_builder()
                .icmpv6(Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Prohibited))
                .write(&mut answer, quoted),
        };
        answer
    }

    fn reply_builder(&self) -> PacketBuilderStep<IpHeaders> {
        match (self.to.ip(), self.from.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), TTL),
            _ => unreachable!("a packet's addresses are of one family"),
        }
    }
}

/// Writes `new` at `place`, and keeps the checksums at `sums` right.
fn overwrite(bytes: &mut [u8], place: usize, new: &[u8], sums: [Option<usize>; 2]) {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair[1]]);
    let old = &mut bytes[place..place + new.len()];
    let change: u32 =
        old.chunks(2).zip(new.chunks(2)).map(|(old, new)| u32::from(!word(old)) + u32::from(word(new))).sum();
    old.copy_from_slice(new);
    for at in sums.into_iter().flatten() {
        let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
        let sum = fold(fold(u32::from(!word(&bytes[at..])) + change));
        bytes[at..at + 2].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
        let mut bytes = Vec::new();
        let reverse = Packet { from: to, to: from, content: Content::Udp, offset: 0 };
        reverse.reply_builder().tcp(from.port(), to.port(), 7, 9).write(&mut bytes, b"odd").unwrap();
        bytes
    }

    #[test]
    fn a_readdressed_packet_is_the_one_that_would_have_been_built() {
        for ends in [
            ["10.0.0.1:1", "255.254.0.9:443", "198.18.0.2:65535", "198.18.0.1:2"],
            ["[::1]:1", "[2001::9]:2", "[fd00::2]:3", "[ffe::1]:4"],
        ] {
            let [from, to, new_from, new_to] = ends.map(|end| end.parse().unwrap());
            let mut bytes = segment(from, to);
            assert_eq!(
                Packet::parse(&bytes).unwrap().readdress(&mut bytes, new_from, new_to),
                segment(new_from, new_to)
            );
        }
    }
}
