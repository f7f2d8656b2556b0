//! The state of one vCPU: at power-on, and in a snapshot.
#![allow(unsafe_code, reason = "restores the XSAVE area")]

use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, KVM_VCPUEVENT_VALID_SIPI_VECTOR, Msrs, kvm_cpuid_entry2, kvm_debugregs,
    kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::CpuBaseline;

use super::cpuid;
use crate::error::{Error, HostContext};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

/// The MSRs that the guest's CPU features let it use, in the order in which they are restored.
const MSRS: [u32; 23] = [
    TSC,
    0x3b,  // TSC_ADJUST
    0x140, // MISC_FEATURES_ENABLES
    0x174, // SYSENTER_CS
    0x175, // SYSENTER_ESP
    0x176, // SYSENTER_EIP
    MISC_ENABLE,
    0x277, // PAT
    MTRR_DEFAULT_TYPE,
    0x4b56_4d01,  // kvm-clock's page
    0x4b56_4d03,  // steal time
    0x4b56_4d04,  // paravirtual EOI
    0x4b56_4d06,  // the vector of asynchronous page faults
    0x4b56_4d02,  // their page. Writing it wakes the tasks that were saved while they waited for memory
    0xc000_0081,  // STAR
    0xc000_0082,  // LSTAR
    0xc000_0083,  // CSTAR
    0xc000_0084,  // SYSCALL_MASK
    0xc000_0102,  // KERNEL_GS_BASE
    0xc000_0103,  // TSC_AUX
    0xc001_0015,  // HWCR
    0xc001_1029,  // DE_CFG
    TSC_DEADLINE, // it means nothing until the TSC and the local APIC are back
];
/// SPEC_CTRL, ARCH_CAPABILITIES, TSX_CTRL and VIRT_SPEC_CTRL. KVM gives them values even for a guest that cannot use
/// them, and another host could refuse those.
const SPECULATION_MSRS: [u32; 4] = [0x48, 0x10a, 0x122, 0xc001_011f];
/// The word of the XSAVE area that says which kinds of state it holds.
const XSAVE_KINDS: usize = 128;
/// Only the guest's timers depend on the TSC's rate, and they do not mind being out by this fraction.
const TSC_TOLERANCE: u32 = 100;
/// The bit of the local APIC's base address that marks the first vCPU.
const BOOT_PROCESSOR: u64 = 1 << 8;

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    tsc_khz: u32,
    cpuid: Vec<kvm_cpuid_entry2>,
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    /// Those that this host has and that are not zero, by index.
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub fn save(vcpu: &VcpuFd) -> Result<Self, Error> {
        let read = || -> Result<Self, kvm_ioctls::Error> {
            // Reading this accepts a pending INIT or SIPI, which changes the rest.
            let mp_state = vcpu.get_mp_state()?;
            let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?.as_slice().to_vec();
            let mut xsave = vcpu.get_xsave()?;
            // Old kernels also list the host's protection keys, which a host without them would refuse.
            xsave.region[XSAVE_KINDS] &= cpuid::xcr0(&cpuid) as u32;
            let speculation =
                SPECULATION_MSRS.into_iter().filter(|_| cpuid::has_speculation_controls(&cpuid));
            Ok(Self {
                mp_state,
                tsc_khz: vcpu.get_tsc_khz()?,
                regs: vcpu.get_regs()?,
                sregs: vcpu.get_sregs()?,
                xsave,
                xcrs: vcpu.get_xcrs()?,
                debug_regs: vcpu.get_debug_regs()?,
                msrs: MSRS
                    .into_iter()
                    .chain(speculation)
                    .filter_map(|index| Some((index, read_msr(vcpu, index)?)))
                    .collect(),
                // A timer that fires meanwhile leaves its deadline for the local APIC, so that is read second.
                lapic: vcpu.get_lapic()?,
                events: vcpu.get_vcpu_events()?,
                cpuid,
            })
        };
        read().host("save a vCPU")
    }

    /// Fails if this host cannot run the vCPU.
    pub fn check_host(&self, kvm: &Kvm) -> Result<(), Error> {
        let supported = cpuid::supported(kvm)?;
        if cpuid::check(&self.cpuid, &supported).is_ok() {
            return Ok(());
        }
        // Some kinds of KVM give a vCPU more features than they list, so a new vCPU is asked, which is slow.
        let sample = kvm.create_vm().and_then(|vm| vm.create_vcpu(0)).host("create a vCPU")?;
        cpuid::set(&sample, &supported)?;
        let offered = sample.get_cpuid2(KVM_MAX_CPUID_ENTRIES).host("read a vCPU's features")?;
        cpuid::check(&self.cpuid, offered.as_slice())
    }

    /// KVM checks each part against those before it, so the order matters.
    pub fn restore(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        let Self { tsc_khz, cpuid, mp_state, regs, sregs, xsave, xcrs, debug_regs, lapic, msrs, events } =
            self;
        let host_khz = vcpu.get_tsc_khz().host("read the TSC's rate")?;
        if host_khz.abs_diff(*tsc_khz) > host_khz / TSC_TOLERANCE && vcpu.set_tsc_khz(*tsc_khz).is_err() {
            return Err(Error::IncompatibleHost(format!("a TSC that can run at {tsc_khz} kHz")));
        }
        cpuid::set(vcpu, cpuid)?;
        let write = || {
            vcpu.set_mp_state(*mp_state)?;
            vcpu.set_regs(regs)?;
            vcpu.set_sregs(sregs)?;
            // SAFETY: KVM reads past the structure only in a process that has asked for AMX, and this has not.
            unsafe { vcpu.set_xsave(xsave) }?;
            vcpu.set_xcrs(xcrs)?;
            vcpu.set_debug_regs(debug_regs)?;
            vcpu.set_lapic(lapic)
        };
        write().host("restore a vCPU")?;
        write_msrs(vcpu, &restoring_writes(msrs, sregs.apic_base & BOOT_PROCESSOR != 0))?;
        // KVM never reports a SIPI's vector, so what was saved of it is not to be believed.
        let events = kvm_vcpu_events { flags: events.flags & !KVM_VCPUEVENT_VALID_SIPI_VECTOR, ..*events };
        vcpu.set_vcpu_events(&events).host("restore a vCPU's events")?;
        notify_paused(vcpu);
        Ok(())
    }
}

/// KVM takes a TSC within a second of the last one written as a request to keep the vCPUs in step, and ignores
/// its value. Before Linux 6.7 a new vCPU counts as a write of zero, so a young guest would lose its TSC. The first
/// vCPU therefore writes a distant value before its own, and the others then fall in step with it.
fn restoring_writes(saved: &[(u32, u64)], is_first_vcpu: bool) -> Vec<(u32, u64)> {
    let tsc = saved.iter().filter(|(index, _)| is_first_vcpu && *index == TSC);
    tsc.map(|(_, value)| (TSC, value.wrapping_add(1 << 40))).chain(saved.iter().copied()).collect()
}

/// Gives new vCPUs their CPUID, and the settings that firmware would.
pub fn reset(kvm: &Kvm, vcpus: &[VcpuFd], baseline: CpuBaseline) -> Result<(), Error> {
    let offered = cpuid::offer(&cpuid::supported(kvm)?, baseline)?;
    for (id, vcpu) in (0..).zip(vcpus) {
        cpuid::set(vcpu, &cpuid::for_vcpu(&offered, id, vcpus.len() as u32))?;
        set_firmware_msrs(vcpu)?;
        set_xcr0(vcpu, cpuid::xcr0(&offered))?;
    }
    Ok(())
}

/// Tells the guest that the vCPU has been paused, so that its watchdogs report no lockup.
pub fn notify_paused(vcpu: &VcpuFd) {
    // It fails until the guest uses kvm-clock.
    let _ = vcpu.kvmclock_ctrl();
}

/// Turns on fast string copies, and makes all memory write-back.
fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<(), Error> {
    let misc = read_msr(vcpu, MISC_ENABLE).unwrap_or(0);
    write_msrs(vcpu, &[(MISC_ENABLE, misc | 1), (MTRR_DEFAULT_TYPE, 1 << 11 | 6)])
}

/// Makes the local APIC's timer fire at once.
pub fn expire_timer(vcpu: &VcpuFd) -> Result<(), Error> {
    write_msrs(vcpu, &[(TSC_DEADLINE, 1)])
}

/// Sets XCR0 as Linux will. Under QEMU's emulation KVM never learns of the guest's own XSETBV, and the guest
/// would have to do without AVX.
fn set_xcr0(vcpu: &VcpuFd, kinds: u64) -> Result<(), Error> {
    let mut registers = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
    registers.xcrs[0].value = kinds;
    vcpu.set_xcrs(&registers).host("set a vCPU's XCR0")
}

/// `None` if the MSR is zero or missing. KVM stops a batch at the first that is missing, so each goes alone.
fn read_msr(vcpu: &VcpuFd, index: u32) -> Option<u64> {
    let mut batch = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
    let count = vcpu.get_msrs(&mut batch).ok()?;
    batch.as_slice().get(..count)?.first().map(|entry| entry.data).filter(|value| *value != 0)
}

fn is_known(msr: &u32) -> bool {
    MSRS.contains(msr) || SPECULATION_MSRS.contains(msr)
}

fn write_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<(), Error> {
    if values.iter().any(|(index, _)| !is_known(index)) {
        return Err(Error::BadState("MSRs"));
    }
    let entries: Vec<_> =
        values.iter().map(|&(index, data)| kvm_msr_entry { index, data, ..Default::default() }).collect();
    let batch = Msrs::from_entries(&entries).map_err(|_| Error::BadState("MSRs"))?;
    match values.get(vcpu.set_msrs(&batch).host("set a vCPU's MSRs")?) {
        Some((index, value)) => {
            Err(Error::IncompatibleHost(format!("support for {value:#x} in MSR {index:#x}")))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_has_its_registers_and_only_known_msrs() {
        let VcpuState { tsc_khz, cpuid, regs, msrs, .. } = crate::vm::tests::fixture().vcpus.remove(0);
        assert_eq!((tsc_khz, cpuid.len(), regs.rip), (2_445_388, 29, 0xffff_ffff_814c_8bf3));
        assert!(msrs.contains(&(MTRR_DEFAULT_TYPE, 0x806)));
        assert!(msrs.iter().all(|(index, _)| is_known(index)));
    }

    #[test]
    fn only_the_first_vcpu_writes_a_distant_tsc_before_its_own() {
        let VcpuState { tsc_khz, sregs, msrs, .. } = crate::vm::tests::fixture().vcpus.remove(0);
        assert_ne!(sregs.apic_base & BOOT_PROCESSOR, 0);
        let writes = restoring_writes(&msrs, true);
        let [(TSC, distant), (TSC, own), ..] = writes[..] else { panic!("{writes:x?}") };
        assert!(distant - own > 10_000 * u64::from(tsc_khz));
        assert_eq!(writes[1..], msrs);
        assert_eq!(restoring_writes(&msrs, false), msrs);
    }
}
