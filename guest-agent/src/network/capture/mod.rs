//! The helper that reads the tunnel. Its stdin is that.
//!
//! A connection's first packet is held until the host has connected, so a refusal reaches `connect` itself. The
//! connection's packets are then readdressed to a listener here, and the kernel's own TCP does the rest.

mod dns;
mod flows;
mod packets;

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use dns::FakeAddresses;
use flows::{Flows, Step};
use packets::{Content, Packet};
use thawbox_guest_protocol::network::{PORT, Reply, Request};
use thawbox_protocol::{lock, message};

use super::{GUEST_ADDRESSES, PEER_ADDRESSES, relay};
use crate::sys::{interfaces, memory, vsock};
use crate::threads;

pub const NAME: &CStr = c"thawbox-net";
const DNS_PORT: u16 = 53;
/// It is fixed, so that clients can tell it from the ports of the guest's own programs.
const LISTENER_PORT: u16 = 49984;
const BACKLOG: i32 = 4096;

struct Capture {
    tunnel: File,
    flows: Mutex<Flows>,
    names: Mutex<FakeAddresses>,
}

pub fn run() -> io::Result<()> {
    memory::tune_allocator(memory::LARGE);
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, LISTENER_PORT))?;
    rustix::net::listen(&listener, BACKLOG)?;
    relay::prepare(&listener)?;
    let tunnel = io::stdin().as_fd().try_clone_to_owned()?.into();
    let capture = Arc::new(Capture { tunnel, flows: Mutex::default(), names: Mutex::default() });
    let acceptor = capture.clone();
    threads::start(move || acceptor.accept(&listener))?;
    let mut buffer = vec![0; interfaces::MTU];
    loop {
        let length = (&capture.tunnel).read(&mut buffer)?;
        capture.handle(&mut buffer[..length]);
    }
}

impl Capture {
    fn handle(self: &Arc<Self>, bytes: &mut [u8]) {
        let Some(packet) = Packet::parse(bytes) else { return };
        match packet.content {
            Content::Tcp { .. }
                if packet.to.ip() == of_family(PEER_ADDRESSES, packet.to)
                    && packet.from.port() == LISTENER_PORT =>
            {
                let ends = lock(&self.flows).ends(packet.to.port());
                if let Some((client, server)) =
                    ends.filter(|(client, _)| client.is_ipv4() == packet.to.is_ipv4())
                {
                    self.send(packet.readdress(bytes, server, client));
                }
            }
            Content::Tcp { syn_sequence, is_reset, .. } => {
                let step = lock(&self.flows).step((packet.from, packet.to), syn_sequence);
                match step {
                    Step::Pass(number) if is_reset => {
                        lock(&self.flows).abandon(number);
                        self.divert(&packet, bytes, number);
                    }
                    Step::Pass(number) => self.divert(&packet, bytes, number),
                    Step::Ask(number) => self.ask(packet, bytes.to_vec(), number),
                    Step::Wait => {}
                    Step::Refuse => self.send(&packet.rejection(bytes)),
                }
            }
            Content::Udp if packet.to == SocketAddr::from((PEER_ADDRESSES.0, DNS_PORT)) => {
                let capture = self.clone();
                let query = packet.payload(bytes).to_vec();
                // Without a thread, the query is asked again.
                let _ = threads::start(move || {
                    let answer = dns::answer(&query, &capture.names, |name| {
                        call(&Request::Lookup(name.into())).is_some()
                    });
                    if let Some(answer) = answer {
                        capture.send(&packet.udp_reply(&answer));
                    }
                });
            }
            Content::Udp | Content::Echo => self.send(&packet.rejection(bytes)),
        }
    }

    fn ask(self: &Arc<Self>, packet: Packet, mut bytes: Vec<u8>, number: u16) {
        let capture = self.clone();
        let asked = threads::start(move || {
            let destination = lock(&capture.names).destination_of(packet.to.ip());
            let host = destination.and_then(|name| call(&Request::ConnectFramed(name, packet.to.port())));
            let is_granted = host.is_some();
            lock(&capture.flows).record_answer(number, host);
            if is_granted {
                capture.divert(&packet, &mut bytes, number)
            } else {
                capture.send(&packet.rejection(&bytes))
            }
        });
        if asked.is_err() {
            lock(&self.flows).record_answer(number, None);
        }
    }

    fn divert(&self, packet: &Packet, bytes: &mut [u8], number: u16) {
        let from = (of_family(PEER_ADDRESSES, packet.to), number);
        let to = (of_family(GUEST_ADDRESSES, packet.to), LISTENER_PORT);
        self.send(packet.readdress(bytes, from.into(), to.into()));
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        for client in listener.incoming().flatten() {
            let is_diverted = |from: &SocketAddr| {
                [IpAddr::from(PEER_ADDRESSES.0), PEER_ADDRESSES.1.into()].contains(&from.ip().to_canonical())
            };
            let Some(number) = client.peer_addr().ok().filter(is_diverted).map(|from| from.port()) else {
                continue;
            };
            let mut flows = lock(&self.flows);
            if let Some(((host, in_use), ends)) = flows.claim(number).zip(flows.ends(number)) {
                drop(flows);
                // Without a thread, both ends are reset.
                let _ = threads::start(move || drop((relay::join(client, host, ends), in_use)));
            }
        }
    }

    fn send(&self, packet: &[u8]) {
        // As on any network, a packet may be lost.
        let _ = (&self.tunnel).write(packet);
    }
}

/// The connection on which the host has granted `request`, if it has.
fn call(request: &Request) -> Option<OwnedFd> {
    let mut host = File::from(vsock::connect_to_host(PORT).ok()?);
    message::send(&mut host, request).ok()?;
    (message::receive::<Reply>(&mut host).ok()? == Reply::Granted).then(|| host.into())
}

fn of_family(addresses: (std::net::Ipv4Addr, Ipv6Addr), like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { addresses.0.into() } else { addresses.1.into() }
}
