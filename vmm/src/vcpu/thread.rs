//! The thread that runs one vCPU, and how it is stopped.
#![allow(unsafe_code, reason = "sets a flag in the page that a running vCPU shares with KVM")]

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use kvm_ioctls::{VcpuExit, VcpuFd};
use thawbox_protocol::lock;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::arch::notify_paused;
use crate::devices::Devices;
use crate::error::{Error, HostContext};
use crate::failure::fail;
use crate::jail::{self, Role, SeccompGuard};

pub struct VcpuThread {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

struct Shared {
    /// The thread holds this lock, except while it is parked.
    vcpu: Mutex<VcpuFd>,
    /// KVM's `immediate_exit`. With it set, `KVM_RUN` completes a half-done instruction and returns.
    stop: &'static AtomicU8,
    /// Passed once to park, and once to go on.
    barrier: Barrier,
}

/// Makes the signal that kicks a vCPU out of the guest do nothing else.
pub fn catch_kicks() -> Result<(), Error> {
    extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    register_signal_handler(SIGRTMIN(), ignore).host("catch a signal")
}

impl VcpuThread {
    pub fn start(
        mut vcpu: VcpuFd,
        devices: Arc<Devices>,
        prepare: Option<impl FnOnce(&VcpuFd) + Send + 'static>,
    ) -> Result<Self, Error> {
        // SAFETY: the byte lies in a mapping that `vcpu` owns, which the thread holds until the process exits.
        // Nothing in this process reads or writes it except through this atomic.
        let stop = unsafe { AtomicU8::from_ptr(&raw mut vcpu.get_kvm_run().immediate_exit) };
        let shared = Arc::new(Shared { vcpu: Mutex::new(vcpu), stop, barrier: Barrier::new(2) });
        let own = Arc::clone(&shared);
        let seccomp = SeccompGuard::new(Role::Vcpu);
        let thread = thread::Builder::new().name("vcpu".into()).spawn(move || {
            if let Some(prepare) = prepare {
                prepare(&lock(&own.vcpu));
            }
            seccomp.apply();
            jail::wait_until_filtered();
            loop {
                run_until_stopped(&mut lock(&own.vcpu), own.stop, &devices)
                    .unwrap_or_else(|error| fail(error));
                own.barrier.wait();
                own.barrier.wait();
                notify_paused(&lock(&own.vcpu));
            }
        });
        Ok(Self { shared, thread: thread.host("start a vCPU's thread")? })
    }

    pub fn kick(&self) -> Result<(), Error> {
        self.shared.stop.store(1, Ordering::SeqCst);
        self.thread.kill(SIGRTMIN()).host("signal a vCPU")
    }

    pub fn wait_until_parked(&self) {
        self.shared.barrier.wait();
    }

    pub fn release(&self) {
        self.shared.stop.store(0, Ordering::SeqCst);
        self.shared.barrier.wait();
    }

    /// The vCPU of a parked thread.
    pub fn vcpu(&self) -> MutexGuard<'_, VcpuFd> {
        lock(&self.shared.vcpu)
    }
}

fn run_until_stopped(vcpu: &mut VcpuFd, stop: &AtomicU8, devices: &Devices) -> Result<(), Error> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => devices.read_mmio(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => devices.write_mmio(address, data),
            Ok(VcpuExit::IoIn(port, data)) => devices.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => devices.write_port(port, data)?,
            Ok(VcpuExit::Shutdown) => return Err(Error::GuestStopped("crashed with a triple fault")),
            Ok(other) => return Err(Error::UnexpectedExit(format!("{other:?}"))),
            Err(error) if error.errno() == libc::EINTR && stop.load(Ordering::SeqCst) != 0 => return Ok(()),
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(error) => return Err(error).host("run the guest"),
        }
    }
}
