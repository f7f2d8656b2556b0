//! What the guest's connection capture asks of the supervisor.
//!
//! A connection begins with one [`Request`] and its [`Reply`]. As with [`crate::agent`], these types only grow.

use serde::{Deserialize, Serialize};

/// The host's vsock port.
pub const PORT: u32 = 1027;
/// The most bytes that a request may take.
pub const MAX_REQUEST: u64 = 1024;
/// Where the guest keeps the certificates that it trusts.
pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// A folder for `PYTHONPATH`, which makes certifi use the bundle.
pub const PYTHON_FOLDER: &str = "/run/thawbox/python";

/// What the guest sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// May this name be given a made-up address?
    Lookup(String),
    /// If it is granted, the rest of the connection leads to this name or address, and port.
    Connect(String, u16),
}

/// What the host sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// It is allowed, and any connection has been made.
    Granted,
    /// It is not allowed, or has failed.
    Refused,
}
