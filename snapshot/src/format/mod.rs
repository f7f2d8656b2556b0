//! The stored form of snapshots.

pub mod envelope;
pub mod layer;
pub mod manifest;
pub mod partial;
pub mod stack;
#[cfg(test)]
mod tests;
