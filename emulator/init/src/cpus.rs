//! Starts the other CPUs, once the kernel has stopped patching its code. Before QEMU 8.1, a CPU that runs code while
//! another patches it can keep a stale translation, and crash.

use std::os::fd::AsRawFd;
use std::{fs, io};

use thawbox_agent::Context;

const KVM_CREATE_VM: libc::Ioctl = 0xae01;
const KVM_CREATE_VCPU: libc::Ioctl = 0xae41;
const KVM_CREATE_IRQCHIP: libc::Ioctl = 0xae60;

pub fn start_others() -> io::Result<()> {
    let switches = (1..).map(|number| format!("/sys/devices/system/cpu/cpu{number}/online"));
    let switches = Vec::from_iter(switches.take_while(|path| fs::exists(path).is_ok_and(|exists| exists)));
    if !switches.is_empty() {
        keep_one_vm().cannot("create a VM")?;
    }
    switches.iter().try_for_each(|path| fs::write(path, "1").cannot(format_args!("write {path}")))
}

/// KVM patches the scheduler and itself whenever its first VM comes or its last one goes.
#[allow(unsafe_code, reason = "calls ioctls")]
fn keep_one_vm() -> io::Result<()> {
    // SAFETY: these requests take only a number.
    let call = |descriptor: &dyn AsRawFd, request| match unsafe {
        libc::ioctl(descriptor.as_raw_fd(), request, 0)
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    };
    let vm = call(&fs::File::open("/dev/kvm")?, KVM_CREATE_VM)?;
    call(&vm, KVM_CREATE_IRQCHIP)?;
    call(&vm, KVM_CREATE_VCPU).map(drop)
}
