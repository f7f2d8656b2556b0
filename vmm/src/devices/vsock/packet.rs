//! The header of a vsock packet (section 5.10.6 of the virtio 1.2 specification).

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
/// Each guest has a device of its own, so all can have the same address.
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

pub const WILL_NOT_RECEIVE: u32 = 1;
pub const WILL_NOT_SEND: u32 = 2;

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub source_cid: U64,
    pub destination_cid: U64,
    pub source_port: U32,
    pub destination_port: U32,
    pub length: U32,
    pub kind: U16,
    pub operation: U16,
    pub flags: U32,
    /// How many unconsumed bytes the sender can hold.
    pub buffer_size: U32,
    /// How many bytes the sender has consumed in all, modulo 2^32.
    pub consumed: U32,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

impl Header {
    pub fn to_guest(ports: Ports, operation: u16) -> Self {
        Self {
            source_cid: HOST_CID.into(),
            destination_cid: GUEST_CID.into(),
            source_port: ports.host.into(),
            destination_port: ports.guest.into(),
            kind: STREAM.into(),
            operation: operation.into(),
            ..Self::default()
        }
    }
}
