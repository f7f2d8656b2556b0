//! Network interfaces, their addresses and their routes.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netdevice};

use super::checked;
use crate::failure::Context;

/// Packets this large cross a tunnel in the fewest steps.
pub const MTU: usize = 65535;
/// A reset is not sent again, so a tunnel has room for those of all connections at once.
const QUEUE_LENGTH: libc::c_int = 2048;

/// Linux's `in6_rtmsg`, whose fields libc keeps to itself.
#[derive(Default)]
#[repr(C)]
struct Route6 {
    destination_source_gateway: [[u8; 16]; 3],
    kind: u32,
    prefix_lengths: [u16; 2],
    metric: u32,
    info: libc::c_ulong,
    flags: u32,
    interface: libc::c_int,
}

/// Brings `lo` up, upon which the kernel gives it its addresses.
pub fn bring_up_loopback() -> io::Result<()> {
    bring_up(&socket(AddressFamily::INET)?, "lo").cannot("bring up the loopback interface")
}

/// Makes an interface with these addresses and both default routes. Its packets can be read from the file.
pub fn open_tunnel(name: &str, address: Ipv4Addr, address6: Ipv6Addr) -> io::Result<File> {
    let tunnel = File::options().read(true).write(true).open("/dev/net/tun")?;
    let socket6 = socket(AddressFamily::INET6)?;
    let socket = socket(AddressFamily::INET)?;
    let mut request = ifreq_for(name);
    let mut address_bytes = [0; 14];
    address_bytes[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    let inet = |sa_data| libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data };
    // SAFETY: each ioctl gets the structure that it takes, and all zeros are valid for `rtentry`. The name that
    // the route points to outlives the call.
    unsafe {
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        ioctl_with(&tunnel, libc::TUNSETIFF, &mut request)?;
        // With no link-local address, IPv6 sets no timers that would wake an idle guest.
        std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/addr_gen_mode"), "1")?;
        request.ifr_ifru.ifru_mtu = MTU as libc::c_int;
        ioctl_with(&socket, libc::SIOCSIFMTU, &mut request)?;
        request.ifr_ifru.ifru_metric = QUEUE_LENGTH;
        ioctl_with(&socket, libc::SIOCSIFTXQLEN, &mut request)?;
        request.ifr_ifru.ifru_addr = inet(address_bytes);
        ioctl_with(&socket, libc::SIOCSIFADDR, &mut request)?;
        bring_up(&socket, name)?;

        let mut route: libc::rtentry = std::mem::zeroed();
        route.rt_dst = inet([0; 14]);
        route.rt_genmask = inet([0; 14]);
        route.rt_flags = libc::RTF_UP;
        route.rt_dev = request.ifr_name.as_mut_ptr();
        ioctl_with(&socket, libc::SIOCADDRT, &mut route)?;

        let interface = netdevice::name_to_index(&socket, name)? as libc::c_int;
        let ifr6_addr = libc::in6_addr { s6_addr: address6.octets() };
        let mut assignment = libc::in6_ifreq { ifr6_addr, ifr6_prefixlen: 128, ifr6_ifindex: interface };
        ioctl_with(&socket6, libc::SIOCSIFADDR, &mut assignment)?;
        ioctl_with(
            &socket6,
            libc::SIOCADDRT,
            &mut Route6 { flags: libc::RTF_UP.into(), interface, ..Route6::default() },
        )?;
    }
    Ok(tunnel)
}

fn bring_up(socket: &OwnedFd, name: &str) -> io::Result<()> {
    let mut request = ifreq_for(name);
    request.ifr_ifru.ifru_flags =
        (libc::IFF_UP | if name == "lo" { 0 } else { libc::IFF_NOARP }) as libc::c_short;
    // SAFETY: this ioctl reads one `ifreq`.
    unsafe { ioctl_with(socket, libc::SIOCSIFFLAGS, &mut request) }
}

fn socket(family: AddressFamily) -> io::Result<OwnedFd> {
    net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).cannot("open a socket")
}

fn ifreq_for(name: &str) -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request
}

/// # Safety
///
/// `T` must be what `request` takes.
unsafe fn ioctl_with<T>(file: &impl AsFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller vouches for it.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) }).map(drop)
}
