//! One entry of `allow` or `deny`.

use std::fmt;
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use crate::Error;
use crate::host::{Host, is_public, is_reserved};

/// Some hosts, and one port or all.
#[derive(Clone, Debug)]
pub struct Rule {
    text: String,
    hosts: Hosts,
    pub(crate) port: Option<u16>,
}

#[derive(Clone, Debug)]
enum Hosts {
    Any,
    /// It begins with a dot.
    Suffix(String),
    Range(IpNet),
    Name(String),
}

impl Rule {
    /// Parses an `allow` rule, which must name its port unless it is `*`.
    pub fn allowing(text: &str) -> Result<Self, Error> {
        match split(text) {
            (hosts, None) if hosts != "*" => Self::denying(text)
                .and(Err(Error::Rule(text.into(), "it needs a port, such as :443, or :* for all"))),
            _ => Self::denying(text),
        }
    }

    /// Parses a `deny` rule. With no port, it matches all ports.
    pub fn denying(text: &str) -> Result<Self, Error> {
        let (hosts, port) = split(text);
        let invalid = |problem| Error::Rule(text.into(), problem);
        let hosts = Hosts::parse(hosts).ok_or_else(|| {
            invalid("give NAME:PORT, *.SUFFIX:PORT, ADDRESS:PORT or CIDR:PORT, with IPv6 in brackets and no scheme")
        })?;
        let number = |port: &str| port.parse().ok().filter(|port| *port > 0);
        let port = port.filter(|port| *port != "*");
        let port = port.map(|port| number(port).ok_or_else(|| invalid("a port is from 1 to 65535, or *")));
        Ok(Self { text: text.into(), hosts, port: port.transpose()? })
    }

    pub(crate) fn is_for_any_host(&self) -> bool {
        matches!(self.hosts, Hosts::Any)
    }

    /// Whether it is `*` with every port. As a `deny`, that is only the default.
    pub(crate) fn is_for_everything(&self) -> bool {
        self.is_for_any_host() && self.port.is_none()
    }

    pub(crate) fn is_for_names(&self) -> bool {
        matches!(self.hosts, Hosts::Suffix(_) | Hosts::Name(_))
    }

    /// `address` is the host's own, or the one that its name has been given by hand.
    pub(crate) fn matches(&self, host: &Host, address: Option<IpAddr>, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
            && match (&self.hosts, host) {
                (Hosts::Any, _) => true,
                (Hosts::Suffix(suffix), Host::Name(name)) => name.ends_with(suffix),
                (Hosts::Name(own), Host::Name(name)) => own == name,
                (Hosts::Range(range), _) => address.is_some_and(|address| range.contains(&address)),
                _ => false,
            }
    }

    /// Ignores any address that a name has, since the name's certificate says nothing about that.
    pub(crate) fn matches_as_named(&self, host: &Host, port: u16) -> bool {
        let address = if let Host::Address(address) = host { Some(*address) } else { None };
        self.matches(host, address, port)
    }

    /// The host that it matches, if it matches only one.
    pub(crate) fn only_host(&self) -> Option<Host> {
        match &self.hosts {
            Hosts::Name(name) => Some(Host::Name(name.clone())),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                Some(Host::Address(range.addr()))
            }
            _ => None,
        }
    }

    /// Whether it allows every host in the wildcard or range `other`, on a port that both match.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.port.zip(other.port).is_none_or(|(own, theirs)| own == theirs)
            && match (&self.hosts, &other.hosts) {
                (Hosts::Any, Hosts::Range(range)) => !is_reserved(*range),
                (Hosts::Any, _) => true,
                (Hosts::Suffix(own), Hosts::Suffix(theirs)) => theirs.ends_with(own),
                (Hosts::Range(own), Hosts::Range(theirs)) => {
                    own.contains(theirs) && self.can_allow(theirs.addr())
                }
                _ => false,
            }
    }

    /// A non-public address is allowed only by a range that holds no public address.
    pub(crate) fn can_allow(&self, address: IpAddr) -> bool {
        is_public(address) || matches!(self.hosts, Hosts::Range(range) if is_reserved(range))
    }

    pub(crate) fn specificity(&self) -> (u8, usize, bool) {
        let (kind, length) = match &self.hosts {
            Hosts::Any => (0, 0),
            Hosts::Suffix(suffix) => (1, suffix.len()),
            Hosts::Range(range) => (2, range.prefix_len().into()),
            Hosts::Name(_) => (3, 0),
        };
        (kind, length, self.port.is_some())
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

impl Hosts {
    fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self::Any);
        }
        let suffix = text.strip_prefix("*.");
        let range = text.rsplit_once('/');
        if let Some((address, length)) = range {
            let address = address.trim_matches(['[', ']']).parse().ok()?;
            let range = IpNet::new(address, length.trim_end_matches(']').parse().ok()?).ok()?.trunc();
            return Some(Self::Range(match (range, range.addr().to_canonical()) {
                (IpNet::V6(_), IpAddr::V4(inner)) => {
                    Ipv4Net::new(inner, range.prefix_len() - 96).ok()?.into()
                }
                _ => range,
            }));
        }
        match (Host::parse(suffix.unwrap_or(text))?, suffix) {
            (Host::Name(name), Some(_)) => Some(Self::Suffix(format!(".{name}"))),
            (Host::Name(name), None) => Some(Self::Name(name)),
            (Host::Address(address), None) => Some(Self::Range(address.into())),
            (Host::Address(_), Some(_)) => None,
        }
    }
}

/// Splits off the port, without taking part of an IPv6 address for one.
fn split(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((hosts, port))
            if !port.contains([']', '/']) && (hosts.contains(']') || !hosts.contains(':')) =>
        {
            (hosts, Some(port))
        }
        _ => (text, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_malformed_rule_is_quoted() {
        let malformed = "a.example a:0 a:65536 a:http :443 https://a.example:443 a*.example:443 *.*.a:1 *.1.2.3.4:1 \
            10.0.0.0/33:1 10.0.0/8:1 ::1 ::1:443 a.example/path:443";
        for text in malformed.split(' ').chain(["", "a :1"]) {
            let error = Rule::allowing(text).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{text:?} is not a valid network rule")), "{error}");
        }
        for text in
            ["*", "*:443", "a:*", "[::1]:1", "[fd00::/8]:1", "[fd00::]/8:1", "[::ffff:10.0.0.0/104]:1"]
        {
            Rule::allowing(text).unwrap();
        }
    }
}
