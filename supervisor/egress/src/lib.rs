//! A sandbox's egress proxy. The guest names a host and a port; the [`EgressProxy`] checks the [`Policy`], resolves
//! the name, connects, and checks the server name in the first bytes. Nothing that the guest sends is trusted.

mod allowed;
mod dial;
mod error;
mod event;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod http;
mod meter;
mod narrowing;
mod policy;
mod proxy;
mod rule;
mod secret;
mod sniff;
mod tls;
pub mod transport;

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
