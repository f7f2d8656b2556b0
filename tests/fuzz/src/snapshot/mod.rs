//! Snapshots from a stranger, who can make any checksum right.

mod forgery;
mod layers;
mod manifest;
mod partial;

pub(crate) use forgery::{Forgery, PAGES};
pub use layers::layers;
pub use manifest::manifest;
pub(crate) use partial::Stored;
pub use partial::partial_layer;
