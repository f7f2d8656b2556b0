//! The names of CPU features, mostly as `/proc/cpuinfo` has them.

/// A leaf, a subleaf, a register, and the names of its bits from bit 0. A bit with none has `-`.
const NAMES: [(u32, u32, &str, &str); 13] = [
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
    (0xd, 1, "eax", "xsaveopt xsavec xgetbv1 xsaves xfd"),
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
];

/// What to call one bit of CPUID.
pub fn name(leaf: u32, subleaf: u32, register: &str, bit: usize) -> String {
    let row = NAMES.iter().find(|row| (row.0, row.1, row.2) == (leaf, subleaf, register));
    let name = row.and_then(|row| row.3.split(' ').nth(bit)).filter(|name| *name != "-");
    name.map_or_else(|| format!("bit {bit} in {register} of leaf {leaf:#x}.{subleaf}"), Into::into)
}
