//! What the guest is told about its processors: one package of single-threaded cores, with some of the host's features.

#[cfg(test)]
mod tests;

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Kvm, VcpuFd};
use thawbox_protocol::monitor::CpuBaseline;

use super::features::{self, HINTS, NAMES, REGISTERS};
use crate::error::{Error, HostContext};

type Leaf = kvm_cpuid_entry2;

const TOPOLOGY: u32 = 0xb;
/// Enough for the largest guest, and no more than any CPU since Haswell has.
const PHYSICAL_ADDRESS_BITS: u32 = 39;
const VIRTUAL_ADDRESS_BITS: u32 = 48;
/// These bits follow the guest's own settings.
const NO_FEATURES: [&str; 3] = ["osxsave", "ospke", "ht"];

/// All that this host's KVM can offer.
pub fn supported(kvm: &Kvm) -> Result<Vec<Leaf>, Error> {
    let all = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).host("ask KVM for its CPU features")?;
    // Old kernels do not list the TSC-deadline timer, nor "running on a hypervisor".
    let complete = |leaf: &Leaf| Leaf {
        ecx: leaf.ecx | if leaf.function == 1 { 1 << 24 | 1 << 31 } else { 0 },
        ..*leaf
    };
    Ok(all.as_slice().iter().map(complete).collect())
}

/// What a new guest gets of the `supported` leaves.
pub fn offer(supported: &[Leaf], baseline: CpuBaseline) -> Result<Vec<Leaf>, Error> {
    let present = Vec::from_iter(features_beyond(supported, &[]));
    let lacking =
        Vec::from_iter(features::required(baseline).filter(|name| !present.iter().any(|own| own == name)));
    if !lacking.is_empty() {
        return Err(Error::BelowBaseline(lacking.join(", ")));
    }
    let allowed = Vec::from_iter(features::allowed(baseline));
    // The vendor, the caches, the APIC's timer, XSAVE's layout, KVM's own leaves, the model's name and the address sizes.
    // With no leaf for an invariant TSC, the guest keeps time by kvm-clock, which is right at any host's TSC rate.
    let is_shown = |leaf: &&Leaf| matches!(leaf.function, 0..=2 | 4 | 6 | 7 | 0xd | 0x4000_0000..=0x8000_0006 | 0x8000_0008 | 0x8000_001d);
    Ok(supported.iter().filter(is_shown).map(|leaf| mask(*leaf, &allowed)).collect())
}

fn mask(mut leaf: Leaf, allowed: &[&str]) -> Leaf {
    let place = (leaf.function, leaf.index);
    for (register, value) in
        REGISTERS.into_iter().zip([&mut leaf.eax, &mut leaf.ebx, &mut leaf.ecx, &mut leaf.edx])
    {
        match (NAMES.iter().find(|row| ((row.0, row.1), row.2) == (place, register)), place) {
            (Some((.., names)), _) => {
                let bits = (0..).zip(names.split(' ')).filter(|(_, name)| allowed.contains(name));
                *value &= bits.fold(0, |mask, (bit, _)| mask | 1 << bit);
            }
            (None, (7, 1..) | (0x4000_0001, _)) => *value = 0,
            (None, _) => {}
        }
    }
    if leaf.function == 0x8000_0008 {
        leaf.eax = PHYSICAL_ADDRESS_BITS.min(leaf.eax & 0xff) | VIRTUAL_ADDRESS_BITS << 8;
    }
    leaf
}

fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
    leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

/// The names of the features that `leaves` have, and `others` lack.
fn features_beyond(leaves: &[Leaf], others: &[Leaf]) -> impl Iterator<Item = String> {
    NAMES.into_iter().flat_map(|(function, index, register, names)| {
        let position =
            REGISTERS.iter().position(|name| *name == register).expect("the table names registers");
        let extra =
            registers(leaves, function, index)[position] & !registers(others, function, index)[position];
        (0..32).filter(move |bit| extra >> bit & 1 == 1).map(move |bit| match names.split(' ').nth(bit) {
            None | Some("" | "-") => format!("bit {bit} in {register} of leaf {function:#x}.{index}"),
            Some(name) => name.into(),
        })
    })
}

/// Whether the guest has the MSRs that control speculation, as those in older snapshots do.
pub fn has_speculation_controls(offered: &[Leaf]) -> bool {
    registers(offered, 7, 0)[3] >> 26 != 0 || registers(offered, 0x8000_0008, 0)[1] >> 12 != 0
}

/// The kinds of state that XSAVE can hold, as the bits of XCR0.
pub fn xcr0(offered: &[Leaf]) -> u64 {
    u64::from(registers(offered, 0xd, 0)[0] | 1)
}

/// The leaves for vCPU `id` of `count`.
pub fn for_vcpu(offered: &[Leaf], id: u32, count: u32) -> Vec<Leaf> {
    let ids = count.next_power_of_two();
    let mut leaves = offered.to_vec();
    for leaf in &mut leaves {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | ids << 16 | id << 24;
                leaf.edx = leaf.edx & !(1 << 28) | u32::from(count > 1) << 28;
            }
            // Intel's caches and AMD's: the third level is shared, and the others are each core's own.
            4 | 0x8000_001d if leaf.eax != 0 => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { ids } else { 1 };
                let cores = if leaf.function == 4 { ids } else { 1 };
                leaf.eax = leaf.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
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
    let is_needed = |name: &String| HINTS.split(' ').chain(NO_FEATURES).all(|spare| spare != name);
    let lacking = Vec::from_iter(features_beyond(saved, supported).filter(is_needed));
    if !lacking.is_empty() {
        return Err(Error::IncompatibleHost(format!("the CPU features {}", lacking.join(", "))));
    }
    Ok(())
}
