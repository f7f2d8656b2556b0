//! The parts of the jail's lists of system calls that other architectures lack.

use libc::{c_int, c_long};
use seccompiler::TargetArch;

pub const TARGET: TargetArch = TargetArch::x86_64;
pub const EPOLL_WAIT: c_long = libc::SYS_epoll_wait;
pub const OPEN: c_long = libc::SYS_open;

/// The numbers of KVM's ioctls that a vCPU's thread needs.
pub const VCPU_IOCTLS: &[c_int] = &[
    0xa5, // KVM_SIGNAL_MSI
    0xad, // KVM_KVMCLOCK_CTRL
];

/// Those that the main thread needs, to interrupt the guest, to save the VM and to advance its clock.
pub const MAIN_IOCTLS: &[c_int] = &[
    0x7b, // KVM_SET_CLOCK
    0x7c, // KVM_GET_CLOCK
    0x81, // KVM_GET_REGS
    0x83, // KVM_GET_SREGS
    0x88, // KVM_GET_MSRS
    0x89, // KVM_SET_MSRS
    0x8e, // KVM_GET_LAPIC
    0x91, // KVM_GET_CPUID2
    0x98, // KVM_GET_MP_STATE
    0x9f, // KVM_GET_VCPU_EVENTS
    0xa1, // KVM_GET_DEBUGREGS
    0xa3, // KVM_GET_TSC_KHZ
    0xa4, // KVM_GET_XSAVE
    0xa5, // KVM_SIGNAL_MSI
    0xa6, // KVM_GET_XCRS
];
