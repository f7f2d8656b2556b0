//! Asks the kernel about another process's TCP socket, as in sock_diag(7). Its peer sees the same FIN whether the
//! program has closed the socket or has only finished sending.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// Of an `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
/// The offsets of `idiag_state` and `idiag_inode` in the answer.
const STATE: usize = 17;
const INODE: usize = 84;
/// FIN_WAIT1, FIN_WAIT2, TIME_WAIT, LAST_ACK and CLOSING.
const STATES_AFTER_FIN: [u8; 5] = [4, 5, 6, 9, 11];

/// A socket's own address, and its peer's.
pub type Endpoints = (SocketAddr, SocketAddr);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketState {
    Open,
    /// Its program has finished sending, and may still read.
    HalfClosed,
    /// No process has it any more.
    Closed,
}

/// `None` if the socket is gone, or is in another network namespace.
pub fn look_up(ends: Endpoints) -> Option<SocketState> {
    let mut answer = [0; 512];
    ask(&request(ends), &mut answer).ok()?;
    if answer[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return None;
    }
    Some(match (STATES_AFTER_FIN.contains(&answer[STATE]), &answer[INODE..INODE + 4]) {
        (false, _) => SocketState::Open,
        (true, [0, 0, 0, 0]) => SocketState::Closed,
        (true, _) => SocketState::HalfClosed,
    })
}

fn ask(request: &[u8], answer: &mut [u8]) -> io::Result<()> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&kernel, request, SendFlags::empty())?;
    // The kernel has answered by the time that `send` returns.
    net::recv(&kernel, answer, RecvFlags::DONTWAIT)?;
    Ok(())
}

fn request((own, peer): Endpoints) -> Vec<u8> {
    let family = if own.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let address = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => [&address.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let sequence_and_sender = [0; 8];
    let any_state = [0xff; 4];
    let any_interface = [0; 4];
    let no_cookie = [0xff; 8];
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &any_state,
        &own.port().to_be_bytes(),
        &peer.port().to_be_bytes(),
        &address(own),
        &address(peer),
        &any_interface,
        &no_cookie,
    ]
    .concat()
}
