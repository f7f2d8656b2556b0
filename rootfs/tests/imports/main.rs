//! Imports of what umoci and skopeo make, from files and from Debian's `docker-registry` on loopback.

mod files;
mod fixtures;
mod listing;
mod refusals;
mod registries;
mod retries;
mod servers;
mod sign_in;
