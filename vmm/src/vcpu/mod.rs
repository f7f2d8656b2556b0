//! The guest's processors.

mod cpuid;
mod features;
mod ioctls;
mod state;
mod thread;

use std::sync::Arc;

pub use ioctls::map_ahead;
use kvm_ioctls::{Kvm, VcpuFd};
pub use state::VcpuState;
use thread::VcpuThread;

use crate::devices::Devices;
use crate::error::{Error, HostContext};

/// Gives new vCPUs their identity, and the settings that firmware would.
pub fn reset(kvm: &Kvm, vcpus: &[VcpuFd]) -> Result<(), Error> {
    let supported = cpuid::supported(kvm)?;
    for (id, vcpu) in (0..).zip(vcpus) {
        cpuid::set(vcpu, &cpuid::for_vcpu(&supported, id, vcpus.len() as u32))?;
        state::set_firmware_msrs(vcpu)?;
        state::enable_saved_state(vcpu, cpuid::saved_state(&supported))?;
    }
    Ok(())
}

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
        self.0.iter().for_each(VcpuThread::wait_until_parked);
        Ok(())
    }

    pub fn resume(&self) {
        self.0.iter().for_each(VcpuThread::release);
    }

    /// They must be paused.
    pub fn save(&self) -> Result<Vec<VcpuState>, Error> {
        self.0.iter().map(|thread| VcpuState::save(&thread.vcpu())).collect()
    }

    /// They must be paused.
    pub fn expire_timers(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|thread| state::expire_timer(&thread.vcpu()))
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
