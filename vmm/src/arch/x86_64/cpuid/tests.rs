//! Which hosts open which snapshots. Each host has the features that tell its generation from the others.

use super::*;

const HASWELL: &str = "pcid invpcid erms pdpe1gb hle rtm md_clear spec_ctrl";
const SKYLAKE: &str = "pcid invpcid erms pdpe1gb hle rtm md_clear spec_ctrl rdseed xsaves mpx mpx_bounds_state \
                       mpx_status_state pku pku_state flush_l1d";
const ICE_LAKE: &str =
    "pcid invpcid erms fsrm pdpe1gb spec_ctrl rdseed xsaves pku pku_state la57 umip sha_ni vaes";

/// A host with the features of `level`, and `others`.
fn host(level: CpuBaseline, others: &str, address_bits: u32) -> Vec<Leaf> {
    let mut names: Vec<&str> = features::required(level).collect();
    names.extend(others.split_whitespace());
    let mut places = Vec::from_iter(NAMES.map(|row| (row.0, row.1)));
    places.dedup();
    let full =
        |(function, index)| Leaf { function, index, eax: !0, ebx: !0, ecx: !0, edx: !0, ..Leaf::default() };
    let mut leaves = Vec::from_iter(places.into_iter().map(|place| mask(full(place), &names)));
    leaves.iter_mut().find(|leaf| leaf.function == 0x8000_0008).unwrap().eax = address_bits;
    leaves
}

fn guest(host: &[Leaf], baseline: CpuBaseline) -> Vec<Leaf> {
    for_vcpu(&offer(host, baseline).unwrap(), 1, 2)
}

#[test]
fn every_feature_in_a_list_has_one_bit() {
    for name in features::allowed(CpuBaseline::Host) {
        let bits = NAMES.iter().flat_map(|row| row.3.split(' ')).filter(|known| *known == name);
        assert_eq!(bits.count(), 1, "{name}");
    }
}

#[test]
fn a_snapshot_opens_on_a_newer_cpu_and_after_a_microcode_update() {
    let saved = guest(&host(CpuBaseline::V4, SKYLAKE, 46), CpuBaseline::Host);
    check(&saved, &host(CpuBaseline::V4, ICE_LAKE, 46)).unwrap();
    let updated = ["hle rtm", "erms", "rdseed", "flush_l1d"]
        .iter()
        .fold(SKYLAKE.to_owned(), |all, gone| all.replace(gone, ""));
    check(&saved, &host(CpuBaseline::V4, &updated, 46)).unwrap();
    assert!(!has_speculation_controls(&saved));
}

#[test]
fn only_with_a_baseline_does_it_open_on_an_older_cpu() {
    let new = host(CpuBaseline::V4, ICE_LAKE, 52);
    let old = host(CpuBaseline::V3, HASWELL, 39);
    check(&guest(&new, CpuBaseline::V3), &old).unwrap();
    let refusal = check(&guest(&new, CpuBaseline::Host), &old).unwrap_err().to_string();
    assert!(refusal.contains("lacks the CPU features avx512f, avx512dq, adx, smap"), "{refusal}");
    let refusal = offer(&old, CpuBaseline::V4).unwrap_err().to_string();
    assert!(refusal.contains("cpu_baseline") && refusal.contains("avx512f"), "{refusal}");
}

#[test]
fn a_guest_that_was_offered_everything_still_needs_all_of_it() {
    let mut saved = host(CpuBaseline::V4, SKYLAKE, 46);
    check(&saved, &saved).unwrap();
    assert!(has_speculation_controls(&saved));
    let offered = host(CpuBaseline::V4, &SKYLAKE.replace(" mpx ", " "), 46);
    saved.iter_mut().find(|leaf| leaf.function == 7).unwrap().ebx |= 1 << 22;
    let refusal = check(&saved, &offered).unwrap_err().to_string();
    assert!(refusal.ends_with("lacks the CPU features mpx, bit 22 in ebx of leaf 0x7.0"), "{refusal}");
    saved.push(Leaf { ebx: 1, ..Leaf::default() });
    assert!(check(&saved, &offered).unwrap_err().to_string().contains("same vendor"));
}
