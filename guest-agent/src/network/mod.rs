//! The guest's side of its network: every route leads to a tunnel, whose packets a helper reads.

pub mod ca;
pub mod capture;
pub mod info_server;
mod relay;
mod socket_state;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::AsFd;

use thawbox_guest_protocol::agent::Reply;

use crate::connection::Connection;
use crate::failure::Context;
use crate::sys::interfaces;
use crate::{etc_files, helpers};

/// The guest's own addresses. The IPv4 ones here are in 198.18.0.0/15, which no real host has.
const GUEST_ADDRESSES: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 18, 0, 1), Ipv6Addr::new(0xfd74, 0x6861, 0x7762, 0, 0, 0, 0, 1));
/// Where captured connections seem to come from. The first is the name server too.
const PEER_ADDRESSES: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 18, 0, 2), Ipv6Addr::new(0xfd74, 0x6861, 0x7762, 0, 0, 0, 0, 2));

/// Packets wait in the tunnel until the helper reads them.
pub fn start() -> io::Result<()> {
    let tunnel = interfaces::open_tunnel("out0", GUEST_ADDRESSES.0, GUEST_ADDRESSES.1)
        .cannot("set up the network interface")?;
    helpers::start(capture::NAME, tunnel.as_fd(), c"/".into())?;
    etc_files::set_name_server(PEER_ADDRESSES.0)
}

/// Joins a connection from the host to a server in the guest.
pub fn connect_inbound(connection: &mut Connection, port: u16) -> io::Result<()> {
    let addresses =
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|own| (own, port).into());
    let server = TcpStream::connect(&addresses[..]).cannot(format_args!("connect to port {port}"))?;
    relay::prepare(&server)?;
    let program = (server.peer_addr()?, server.local_addr()?);
    connection.send(&Reply::Done)?;
    relay::join(server, connection.as_fd().try_clone_to_owned()?, program);
    Ok(())
}
