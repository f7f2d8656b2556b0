//! The guest's side of its network: every route leads to a tunnel, whose packets a helper reads.

pub mod capture;
mod relay;
pub mod trust;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::AsFd;

use thawbox_protocol::agent::Reply;

use crate::connection::Connection;
use crate::failure::Context;
use crate::sys::interfaces;
use crate::{helpers, names};

/// The guest's own addresses. The IPv4 ones here are all in 198.18.0.0/15, which no real host has.
const OWN: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 18, 0, 1), Ipv6Addr::new(0xfd74, 0x6861, 0x7762, 0, 0, 0, 0, 1));
/// Where captured connections seem to come from. The first is the name server too.
const PEER: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 18, 0, 2), Ipv6Addr::new(0xfd74, 0x6861, 0x7762, 0, 0, 0, 0, 2));

/// Packets wait in the tunnel until the helper reads them.
pub fn start() -> io::Result<()> {
    let tunnel = interfaces::open_tunnel("out0", OWN.0, OWN.1).cannot("set up the network interface")?;
    helpers::start(capture::NAME, tunnel.as_fd(), rustix::stdio::stderr(), c"/".into())?;
    names::cover("resolv.conf", format!("nameserver {}\n", PEER.0).as_bytes())
        .map(drop)
        .cannot("set up /etc/resolv.conf")
}

/// Joins a connection from the host to a server in the guest.
pub fn admit(connection: &mut Connection, port: u16) -> io::Result<()> {
    let addresses =
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|own| (own, port).into());
    let server = TcpStream::connect(&addresses[..]).cannot(format_args!("connect to port {port}"))?;
    connection.send(&Reply::Done)?;
    relay::join(server, connection.as_fd().try_clone_to_owned()?);
    Ok(())
}
