//! The CPU features that a guest is offered, by their names, which are mostly those of `/proc/cpuinfo`.
//!
//! A snapshot opens only where all that its guest was offered still exists. So the lists leave out what thawbox's
//! kernel does not use, such as the controls of speculation, and what later CPUs or microcode have withdrawn: MPX, TSX,
//! RDSEED, and the extensions of a single generation. They also leave out what has state that a snapshot does not hold.

use thawbox_protocol::monitor::CpuBaseline;

/// What KVM has on every host that thawbox runs on.
const COMMON: &str = "fpu vme de pse tsc msr pae mce cx8 apic sep mtrr pge mca cmov pat pse36 clflush mmx fxsr sse \
    sse2 syscall nx lm rdtscp x2apic tsc_deadline_timer tsc_adjust hypervisor x87_state sse_state kvm_no_io_delay \
    kvm_clock kvm_clock_stable kvm_async_pf kvm_async_pf_interrupt kvm_steal_time kvm_pv_eoi kvm_pv_unhalt \
    kvm_pv_tlb_flush kvm_pv_ipi kvm_pv_sched_yield";
/// These only say that string instructions are fast, so a guest loses nothing but speed with them.
pub const HINTS: &str = "erms fsrm fzrm fsrs fsrc";
/// What each level of the x86-64 psABI adds. The third also has what Haswell and Zen share beyond it.
const LEVELS: [&str; 3] = [
    "sse3 ssse3 sse4_1 sse4_2 cx16 popcnt lahf_lm",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave avx_state aes pclmulqdq rdrand fsgsbase smep xsaveopt",
    "avx512f avx512bw avx512cd avx512dq avx512vl avx512_mask_state avx512_upper_state avx512_high_state adx smap \
     clflushopt clwb xsavec xgetbv1 3dnowprefetch",
];
/// What a guest with no baseline also gets, where the host has it.
const BEYOND_LEVELS: &str = "pcid invpcid umip pdpe1gb xsaves rdpid sha_ni gfni vaes vpclmulqdq movdiri movdir64b \
    serialize avx512ifma avx512vbmi avx512_vbmi2 avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 \
    avx_vnni avx_ifma avx_vnni_int8 avx_vnni_int16 avx_ne_convert cmpccxadd sha512 sm3 sm4 sse4a misalignsse";

pub const REGISTERS: [&str; 4] = ["eax", "ebx", "ecx", "edx"];
/// Each register that lists features: its leaf, its subleaf, and the names of its bits from bit 0, or `-`.
pub const NAMES: [(u32, u32, &str, &str); 18] = [
    (
        1,
        0,
        "ecx",
        "sse3 pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm - pcid dca \
         sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx f16c rdrand hypervisor",
    ),
    (
        1,
        0,
        "edx",
        "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov pat pse36 pn clflush - dts acpi mmx \
         fxsr sse sse2 ss ht tm ia64 pbe",
    ),
    (
        7,
        0,
        "ebx",
        "fsgsbase tsc_adjust sgx bmi1 hle avx2 fdp_excptn_only smep bmi2 erms invpcid rtm cqm zero_fcs_fds \
         mpx rdt_a avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf avx512er \
         avx512cd sha_ni avx512bw avx512vl",
    ),
    (
        7,
        0,
        "ecx",
        "- avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq avx512_vnni \
         avx512_bitalg tme avx512_vpopcntdq - la57 - - - - - rdpid - bus_lock_detect cldemote - movdiri \
         movdir64b enqcmd sgx_lc pks",
    ),
    (
        7,
        0,
        "edx",
        "- - avx512_4vnniw avx512_4fmaps fsrm - - - avx512_vp2intersect srbds_ctrl md_clear rtm_always_abort \
         - tsx_force_abort serialize hybrid_cpu tsxldtrk - pconfig arch_lbr ibt - amx_bf16 avx512_fp16 \
         amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d arch_capabilities core_capabilities spec_ctrl_ssbd",
    ),
    (
        7,
        1,
        "eax",
        "sha512 sm3 sm4 - avx_vnni avx512_bf16 lass cmpccxadd - - fzrm fsrs fsrc - - - - fred lkgs wrmsrns - \
         amx_fp16 - avx_ifma - - lam",
    ),
    (7, 1, "edx", "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16 - - - prefetchiti"),
    (7, 2, "edx", "intel_psfd ipred_ctrl rrsba_ctrl ddpd_u bhi_ctrl mcdt_no"),
    (
        0xd,
        0,
        "eax",
        "x87_state sse_state avx_state mpx_bounds_state mpx_status_state avx512_mask_state \
         avx512_upper_state avx512_high_state - pku_state",
    ),
    (0xd, 0, "edx", ""),
    (0xd, 1, "eax", "xsaveopt xsavec xgetbv1 xsaves xfd"),
    (0xd, 1, "ecx", ""),
    (0xd, 1, "edx", ""),
    (
        0x4000_0001,
        0,
        "eax",
        "- kvm_no_io_delay - kvm_clock kvm_async_pf kvm_steal_time kvm_pv_eoi kvm_pv_unhalt - kvm_pv_tlb_flush - \
         kvm_pv_ipi - kvm_pv_sched_yield kvm_async_pf_interrupt - - - - - - - - - kvm_clock_stable",
    ),
    (
        0x8000_0001,
        0,
        "ecx",
        "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs xop skinit \
         wdt - lwp fma4 tce - nodeid_msr - tbm",
    ),
    (
        0x8000_0001,
        0,
        "edx",
        "- - - - - - - - - - - syscall - - - - - - - mp nx - mmxext - - fxsr_opt pdpe1gb rdtscp - lm \
         3dnowext 3dnow",
    ),
    (
        0x8000_0008,
        0,
        "ebx",
        "clzero irperf xsaveerptr - rdpru - - - - wbnoinvd - - amd_ibpb - amd_ibrs amd_stibp - \
         amd_stibp_always_on - - - - - amd_ppin amd_ssbd virt_ssbd amd_ssb_no cppc amd_psfd btc_no \
         amd_ibpb_ret",
    ),
    (0x8000_0021, 0, "eax", ""),
];

/// The features that a host must have for `baseline`.
pub fn required(baseline: CpuBaseline) -> impl Iterator<Item = &'static str> {
    LEVELS.into_iter().take(baseline.level().map_or(0, |level| level - 1)).flat_map(str::split_whitespace)
}

/// The features that a guest gets under `baseline`, if the host has them.
pub fn allowed(baseline: CpuBaseline) -> impl Iterator<Item = &'static str> {
    let levels =
        LEVELS.into_iter().chain([BEYOND_LEVELS]).take(baseline.level().map_or(4, |level| level - 1));
    levels.chain([COMMON, HINTS]).flat_map(str::split_whitespace)
}
