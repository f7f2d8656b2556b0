//! Fuzz harnesses for what a guest sends to its egress proxy. Nothing here can resolve a name or make a connection.

mod http2;
mod requests;
mod secrets;
mod sniff;

pub use http2::http2_requests;
pub use requests::network;
pub use secrets::secret_headers;
pub use sniff::first_bytes;
