//! A port of the host that leads to one of the guest.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// As text it is `[ADDRESS:]HOST:GUEST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct Port {
    /// Where to listen. The default address is loopback, and port 0 is any that is free.
    pub host: SocketAddr,
    /// The port on the guest's loopback.
    pub guest: u16,
}

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (host, guest) = text.rsplit_once(':')?;
            let host =
                host.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| host.parse());
            Some(Self { host: host.ok()?, guest: guest.parse().ok().filter(|port| *port > 0)? })
        };
        parse().ok_or_else(|| Error::Invalid(format!("{text:?} is not [ADDRESS:]HOST_PORT:GUEST_PORT")))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.guest)
    }
}

impl TryFrom<String> for Port {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Port> for String {
    fn from(port: Port) -> Self {
        port.to_string()
    }
}
