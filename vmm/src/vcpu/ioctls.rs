//! Two vCPU ioctls that kvm-ioctls does not wrap.
#![allow(unsafe_code, reason = "calls ioctls")]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::FromRawFd;

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::{ioctl, ioctl_with_mut_ref};
use vmm_sys_util::{ioctl_io_nr, ioctl_iowr_nr};

ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);
ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// Fills the nested page tables for some guest addresses, as reading them would. It needs Linux 6.11.
pub fn prefault(vcpu: &VcpuFd, addresses: Range<u64>) -> io::Result<()> {
    let size = addresses.end - addresses.start;
    let mut rest = kvm_pre_fault_memory { gpa: addresses.start, size, ..Default::default() };
    while rest.size > 0 {
        // SAFETY: `rest` is the structure that this ioctl reads and updates.
        if unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut rest) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A vCPU's counters by name.
pub fn statistics(vcpu: &VcpuFd) -> io::Result<BTreeMap<String, u64>> {
    // SAFETY: this ioctl takes no argument.
    let descriptor = unsafe { ioctl(vcpu, KVM_GET_STATS_FD()) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    let mut bytes = Vec::new();
    // SAFETY: the ioctl returned a new descriptor, which nothing else owns.
    let file = unsafe { File::from_raw_fd(descriptor) };
    // A bare file would be asked for its size, with system calls that the jail does not allow.
    file.take(u64::MAX).read_to_end(&mut bytes)?;
    parse(&bytes).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Reads `kvm_stats_header`, and then each `kvm_stats_desc` with its name and its first value.
fn parse(bytes: &[u8]) -> Option<BTreeMap<String, u64>> {
    const DESCRIPTOR: usize = 16;
    let word = |offset: usize| Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?) as usize);
    let name_bytes = word(4)?;
    let count = word(8)?;
    let descriptors = word(16)?;
    let data = word(20)?;
    let counter = |index| {
        let descriptor = descriptors + index * (DESCRIPTOR + name_bytes);
        let name = CStr::from_bytes_until_nul(bytes.get(descriptor + DESCRIPTOR..)?).ok()?;
        let value = u64::from_ne_bytes(*bytes.get(data + word(descriptor + 8)?..)?.first_chunk()?);
        Some((name.to_str().ok()?.to_owned(), value))
    };
    (0..count).map(counter).collect()
}
