//! The guest's processors.

mod ioctls;
mod thread;

use std::sync::Arc;

pub use ioctls::prefault;
use kvm_ioctls::VcpuFd;
use thread::VcpuThread;

use crate::arch::{VcpuState, expire_timer};
use crate::devices::Devices;
use crate::error::{Error, HostContext};

/// All vCPUs, each on its thread.
pub struct Vcpus(Vec<VcpuThread>);

impl Vcpus {
    pub fn start(
        vcpus: Vec<VcpuFd>,
        devices: &Arc<Devices>,
        prepare: impl FnOnce(&VcpuFd) + Send + 'static,
    ) -> Result<Self, Error> {
        thread::catch_kicks()?;
        let mut prepare = Some(prepare);
        let start = |vcpu| VcpuThread::start(vcpu, Arc::clone(devices), prepare.take());
        vcpus.into_iter().map(start).collect::<Result<_, _>>().map(Self)
    }

    /// Returns once every vCPU is between two instructions, and outside the guest.
    pub fn pause(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(VcpuThread::kick)?;
        for thread in &self.0 {
            thread.wait_until_parked();
        }
        Ok(())
    }

    pub fn resume(&self) {
        for thread in &self.0 {
            thread.release();
        }
    }

    /// They must be paused.
    pub fn save(&self) -> Result<Vec<VcpuState>, Error> {
        self.0.iter().map(|thread| VcpuState::save(&thread.vcpu())).collect()
    }

    /// They must be paused.
    pub fn expire_timers(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|thread| expire_timer(&thread.vcpu()))
    }

    /// The sums of some of KVM's counters. The vCPUs must be paused.
    pub fn statistics<const N: usize>(&self, names: [&str; N]) -> Result<[u64; N], Error> {
        let mut sums = [0; N];
        for thread in &self.0 {
            let statistics = ioctls::statistics(&thread.vcpu()).host("read KVM's statistics")?;
            for (sum, name) in sums.iter_mut().zip(names) {
                *sum += statistics.get(name).unwrap_or(&0);
            }
        }
        Ok(sums)
    }
}
