//! What the guest is told about its processors: one package of single-threaded cores, with the host's
//! features except those whose state a snapshot does not hold.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Kvm, VcpuFd};

use super::feature_names;
use crate::error::{Error, HostContext};

type Leaf = kvm_cpuid_entry2;

const TOPOLOGY: u32 = 0xb;
/// Performance monitoring, both forms of topology, SGX, processor trace, LBR, AMX twice, SVM, AMD's cache and
/// core topology, memory encryption and AMD's performance monitoring.
const HIDDEN_LEAVES: [u32; 13] = [
    0xa,
    TOPOLOGY,
    0x1f,
    0x12,
    0x14,
    0x1c,
    0x1d,
    0x1e,
    0x8000_000a,
    0x8000_001d,
    0x8000_001e,
    0x8000_001f,
    0x8000_0022,
];
/// The registers that list instructions and saved state, as leaf, subleaf and the masks of eax to edx.
const FEATURES: [(u32, u32, [u32; 4]); 9] = [
    (1, 0, [0, 0, !bits([27]), !bits([28])]),
    (7, 0, [0, !0, !bits([4]), !0]),
    (7, 1, [!0, 0, 0, !0]),
    (7, 2, [0, 0, 0, !0]),
    (0xd, 0, [!0, 0, 0, !0]),
    (0xd, 1, [!0, 0, !0, !0]),
    (0x8000_0001, 0, [0, 0, !0, !0]),
    (0x8000_0008, 0, [0, !0, 0, 0]),
    (0x8000_0021, 0, [!0, 0, 0, 0]),
];

const fn bits<const N: usize>(numbers: [u32; N]) -> u32 {
    let mut mask = 0;
    let mut index = 0;
    while index < N {
        mask |= 1 << numbers[index];
        index += 1;
    }
    mask
}

/// What this host can offer a guest.
pub fn supported(kvm: &Kvm) -> Result<Vec<Leaf>, Error> {
    let all = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).host("ask KVM for its CPU features")?;
    Ok(all.as_slice().iter().filter(|leaf| !HIDDEN_LEAVES.contains(&leaf.function)).map(mask).collect())
}

fn mask(leaf: &Leaf) -> Leaf {
    let mut leaf = *leaf;
    match (leaf.function, leaf.index) {
        // No MONITOR, VMX or performance capabilities. A TSC-deadline timer, and "running on a hypervisor".
        (1, _) => leaf.ecx = leaf.ecx & !bits([3, 5, 15]) | bits([24, 31]),
        (7, 0) => {
            leaf.ebx &= !bits([2, 25]); // SGX, processor trace
            leaf.ecx &= !bits([5, 7, 30]); // user-level waits, shadow stacks, SGX launch control
            leaf.edx &= !bits([19, 20, 22, 24, 25]); // LBR, branch tracking, AMX
        }
        (7, 1) => leaf.eax &= !bits([17, 21]),   // FRED, AMX
        (0xd, 0) => leaf.eax &= !bits([17, 18]), // AMX's state
        (0xd, 1) => {
            leaf.eax &= !bits([4]); // XFD
            leaf.ecx = 0; // all supervisor state
        }
        // Only kvm-clock and its stable bit, no I/O delay, and the shortcuts for EOI, spinlocks and IPIs.
        (0x4000_0001, _) => {
            leaf.eax &= bits([1, 3, 6, 7, 11, 24]);
            leaf.edx = 0;
        }
        (0x8000_0001, _) => leaf.ecx &= !bits([2, 22, 23]), // SVM, topology extensions, performance counters
        // With no invariant TSC the guest keeps time by kvm-clock, which is right at any host's TSC rate.
        (0x8000_0007, _) => leaf.edx = 0,
        _ => {}
    }
    leaf
}

/// The kinds of state that XSAVE can hold, as the bits of XCR0.
pub fn xcr0(supported: &[Leaf]) -> u64 {
    let leaf = supported.iter().find(|leaf| (leaf.function, leaf.index) == (0xd, 0));
    leaf.map_or(1, |leaf| u64::from(leaf.edx) << 32 | u64::from(leaf.eax))
}

/// The leaves for vCPU `id` of `count`.
pub fn for_vcpu(supported: &[Leaf], id: u32, count: u32) -> Vec<Leaf> {
    let ids = count.next_power_of_two();
    let mut leaves = supported.to_vec();
    for leaf in &mut leaves {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | ids << 16 | id << 24;
                leaf.edx = leaf.edx & !bits([28]) | u32::from(count > 1) << 28;
            }
            // Intel's caches: the third level is shared, and the others are each core's own.
            4 if leaf.eax != 0 => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { ids } else { 1 };
                leaf.eax = leaf.eax & 0x3fff | (sharers - 1) << 14 | (ids - 1) << 26;
            }
            0x8000_0008 => leaf.ecx = ids.ilog2() << 12 | (count - 1),
            _ => {}
        }
    }
    // Threads in a core, cores in a package, and the end of the list.
    for (index, (shift, members, kind)) in (0..).zip([(0, 1, 1), (ids.ilog2(), count, 2), (0, 0, 0)]) {
        leaves.push(Leaf {
            function: TOPOLOGY,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: shift,
            ebx: members,
            ecx: kind << 8 | index,
            edx: id,
            ..Leaf::default()
        });
    }
    leaves
}

pub fn set(vcpu: &VcpuFd, leaves: &[Leaf]) -> Result<(), Error> {
    let table = CpuId::from_entries(leaves).map_err(|_| Error::BadState("CPU features"))?;
    vcpu.set_cpuid2(&table).host("set a vCPU's features")
}

/// Fails if a guest that was told `saved` would miss something among the `supported` leaves.
pub fn check(saved: &[Leaf], supported: &[Leaf]) -> Result<(), Error> {
    let registers = |leaves: &[Leaf], function, index| {
        let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    };
    let vendor = |leaves| {
        let [_, ebx, ecx, edx] = registers(leaves, 0, 0);
        [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened().escape_ascii().to_string()
    };
    let theirs = vendor(saved);
    let ours = vendor(supported);
    if theirs != ours {
        return Err(Error::IncompatibleHost(format!(
            "a CPU from the same vendor, {theirs} (its own is from {ours})"
        )));
    }
    let address_bits = |leaves| registers(leaves, 0x8000_0008, 0)[0] & 0xff;
    if address_bits(saved) > address_bits(supported) {
        return Err(Error::IncompatibleHost(format!("physical addresses of {} bits", address_bits(saved))));
    }
    let mut lacking = Vec::new();
    for (function, index, masks) in FEATURES {
        let wanted = registers(saved, function, index);
        let offered = registers(supported, function, index);
        for (register, name) in ["eax", "ebx", "ecx", "edx"].into_iter().enumerate() {
            let missing = wanted[register] & masks[register] & !offered[register];
            let bits = (0..32).filter(|bit| missing >> bit & 1 == 1);
            lacking.extend(bits.map(|bit| feature_names::name(function, index, name, bit)));
        }
    }
    if !lacking.is_empty() {
        return Err(Error::IncompatibleHost(format!("the CPU features {}", lacking.join(", "))));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_must_offer_every_feature_that_the_guest_was_promised() {
        let host = |vendor, features| {
            [Leaf { ebx: vendor, ..Leaf::default() }, Leaf { function: 7, ebx: features, ..Leaf::default() }]
        };
        let saved = for_vcpu(&host(1, bits([1, 5, 16, 22])), 1, 2);
        check(&saved, &host(1, !0)).unwrap();
        let cause = |offered: &[Leaf]| check(&saved, offered).unwrap_err().to_string();
        assert!(
            cause(&host(1, 0b0010))
                .ends_with("lacks the CPU features avx2, avx512f, bit 22 in ebx of leaf 0x7.0")
        );
        assert!(cause(&host(2, !0)).contains("same vendor"));
    }
}
