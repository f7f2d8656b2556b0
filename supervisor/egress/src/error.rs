//! What can be wrong with the settings, and why a connection is given up.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

/// Why an egress proxy cannot be set up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A rule, and what is wrong with it.
    #[error("{0:?} is not a valid network rule: {1}")]
    Rule(String, &'static str),
    /// A name that was to be given an address.
    #[error("{0:?} is not a host name")]
    Name(String),
    /// The upstream proxy's URL, which is not quoted because it may hold a password.
    #[error("the proxy must be given as http://[USER:PASSWORD@]HOST:PORT")]
    Proxy,
    /// A secret's variable, and what is wrong with it.
    #[error("the secret {0:?} cannot be used: {1}")]
    Secret(String, &'static str),
    /// The hosts of a header rule, and what is wrong with one of its headers.
    #[error("the headers for {0:?} cannot be set: {1}")]
    Header(String, String),
    /// A file of extra roots, and what is wrong with it.
    #[error("cannot take certificates from {0:?}: {1}")]
    Roots(PathBuf, String),
    /// The sandbox's certificate authority cannot be made or read.
    #[error("cannot set up the sandbox's certificate authority: {0}")]
    Authority(#[from] rcgen::Error),
}

/// Why a look-up, a connection or a request did not go through.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("that is not a host name or an address")]
    InvalidHost,
    /// Holds a rule that would allow it.
    #[error("no rule allows it; `--allow {0}` would")]
    NotAllowed(String),
    #[error("no rule allows it; `--allow {0}:443` would, or the same with another port")]
    NoPortAllowed(String),
    #[error("its HTTP request is not valid: {0}")]
    Malformed(String),
    #[error("the rule `deny {0}` forbids it")]
    Denied(String),
    #[error("it resolves to {0}, which is not public; `--add-host {1}:{0}` would grant that")]
    NotPublic(IpAddr, String),
    #[error("its {0} is {1:?}, which is not the destination that was allowed")]
    NameMismatch(&'static str, String),
    #[error("its {0} cannot be checked")]
    Unparseable(&'static str),
    #[error("the sandbox has reached its limit on {0}")]
    Limit(&'static str),
    #[error("the policy has changed")]
    Revoked,
    #[error("TLS with the server failed: {0}")]
    Untrusted(io::Error),
    /// The server has sent no valid answer to a request.
    #[error(transparent)]
    NoResponse(hyper::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Failure {
    /// Whether thawbox has stopped it, and not the network.
    pub fn is_denial(&self) -> bool {
        !matches!(self, Self::NoResponse(_) | Self::Io(_))
    }
}
