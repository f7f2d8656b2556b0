//! The size of a VM, and its limits.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{BLOCK_PAGES, PAGE};

/// The size of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmSize {
    /// The number of vCPUs.
    pub cpus: u8,
    /// Bytes of memory.
    pub memory: u64,
    /// Bytes of writable disk.
    pub disk: u64,
}

impl VmSize {
    /// How many vCPUs a VM can have.
    pub const CPUS: RangeInclusive<u32> = 1..=32;
    /// How many bytes of memory it can have. Each block can become a mapping of its own, and a process may have
    /// about 65,000 mappings.
    pub const MEMORY: RangeInclusive<u64> = 64 << 20..=64 << 30;
    /// The most bytes of disk.
    pub const MAX_DISK: u64 = 1 << 40;

    /// Fails if no VM can have this size. The error completes the sentence "no VM can have ...".
    pub fn check(&self) -> Result<(), &'static str> {
        if !Self::CPUS.contains(&self.cpus.into()) {
            return Err("that many vCPUs");
        }
        if !Self::MEMORY.contains(&self.memory) || !self.memory.is_multiple_of(BLOCK_PAGES * PAGE as u64) {
            return Err("that size of memory");
        }
        if self.disk > Self::MAX_DISK || !self.disk.is_multiple_of(PAGE as u64) {
            return Err("that size of disk");
        }
        Ok(())
    }
}
