//! A sandbox's way out. The guest names a host and a port; the [`Gate`] checks the [`Policy`], resolves the name,
//! connects, and watches what is said first. Nothing that the guest sends is trusted.

mod dial;
mod error;
mod event;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod host;
mod http;
mod meter;
mod narrowing;
mod opening;
mod policy;
mod rule;
mod secret;
mod tls;

pub use dial::Proxy;
pub use error::Error;
pub use event::{Event, Kind, Sink};
pub use gate::{Gate, Settings};
pub use meter::Limits;
pub use narrowing::Narrowing;
pub use policy::Policy;
pub use rule::Rule;
pub use secret::{Secret, placeholder};
use thawbox_protocol::lock;
