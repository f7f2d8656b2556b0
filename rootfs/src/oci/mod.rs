//! How OCI names content and images. Imports from files and pulls from registries both use it.

mod digest;
mod reference;

pub use digest::{Hasher, OciDigest};
pub use reference::{DEFAULT_REGISTRY, Reference, is_reference, registry_of};
