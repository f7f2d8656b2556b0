//! Host names and addresses, in canonical form.

use std::fmt;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;

const MAX_NAME: usize = 253;

/// What is not the public internet: IANA's special-purpose blocks, Azure's platform address, and all of IPv6
/// outside global unicast. That leaves out every way to wrap an IPv4 address in an IPv6 one.
static RESERVED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let blocks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
        192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 \
        224.0.0.0/3 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    blocks.split(' ').map(|block| block.parse().expect("the list is valid")).collect()
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// In lower-case ASCII, with no dot at its end.
    Name(String),
    /// Never an IPv4-mapped IPv6 address.
    Address(IpAddr),
}

impl Host {
    /// Reads it as a browser would, so `0x7f.1` is an address, which no resolver gets to see.
    pub fn parse(text: &str) -> Option<Self> {
        let address = match text.parse().map_err(|_| url::Host::parse(text)) {
            Ok(address) => address,
            Err(Ok(url::Host::Ipv4(address))) => IpAddr::V4(address),
            Err(Ok(url::Host::Ipv6(address))) => IpAddr::V6(address),
            Err(Ok(url::Host::Domain(name))) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
                let is_label = |label: &str| (1..64).contains(&label.len()) && label.bytes().all(is_plain);
                return (name.len() <= MAX_NAME && name.split('.').all(is_label))
                    .then(|| Self::Name(name.into()));
            }
            Err(Err(_)) => return None,
        };
        Some(Self::Address(address.to_canonical()))
    }

    /// `HOST:PORT`, with an IPv6 address in brackets.
    pub fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            other => format!("{other}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

/// Whether none of `range` is the public internet.
pub fn is_reserved(range: IpNet) -> bool {
    RESERVED.iter().any(|block| block.contains(&range))
}

pub fn is_public(address: IpAddr) -> bool {
    !is_reserved(address.to_canonical().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_changes_nothing() {
        let plain = |text| Host::parse(text).map(|host| host.to_string());
        for text in [
            "127.1",
            "0x7f.0.0.1",
            "2130706433",
            "0177.0.0.1.",
            "::ffff:127.0.0.1",
            "[::FFFF:7f00:1]",
            "１２７。0。0。1",
        ] {
            assert_eq!(plain(text).unwrap(), "127.0.0.1", "{text}");
        }
        assert_eq!(plain("BÜcher.Example.").unwrap(), "xn--bcher-kva.example");
        for text in
            ["", ".", "a..b", "a.b..", "a b", "a/b", "a\0", "a\r\nb", "a:1", "*.a", "1.2.3.4.5", "fe80::1%lo"]
        {
            assert_eq!(plain(text), None, "{text:?}");
        }
    }
}
