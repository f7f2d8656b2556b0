//! A sandbox's egress proxy. The guest names a host and a port; the [`EgressProxy`] checks the [`Policy`], resolves
//! the name, connects, and checks the server name in the first bytes. Nothing that the guest sends is trusted.

mod allowed;
mod credentials;
mod dial;
mod error;
mod event;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod http;
mod http2;
mod meter;
mod narrowing;
mod policy;
mod proxy;
mod rule;
mod secret;
mod sniff;
mod target;
mod tls;
pub mod transport;

pub use credentials::{Credentials, Header, HeaderRule};
pub use dial::UpstreamProxy;
pub use error::Error;
pub use event::{Event, Kind, Sink};
pub use meter::Limits;
pub use narrowing::Narrowing;
pub use policy::{Ceiling, Policy};
pub use proxy::{EgressProxy, Settings};
pub use rule::Rule;
pub use secret::{Secret, placeholder};
use thawbox_protocol::lock;
