//! What crosses the boundary of the guest. Saved snapshots hold running agents, so these types only grow.

pub mod agent;
mod common;
pub mod files;
#[cfg(test)]
mod fixtures;
pub mod network;
pub mod s3;
pub mod volumes;
