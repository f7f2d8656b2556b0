//! What a confined harness can reach.

use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
use thawbox_fuzz_kit::confined;

#[test]
fn landlock_keeps_a_harness_from_writing_elsewhere_and_binds_no_other_thread() {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let has_landlock = strict.handle_access(AccessFs::WriteFile).and_then(Ruleset::create).is_ok();
    let elsewhere = tempfile::tempdir().unwrap();
    let write = || std::fs::write(elsewhere.path().join("file"), "text");
    confined(&[], |scratch| {
        scratch.write("share/file", "text");
        assert_eq!(write().is_err(), has_landlock);
    });
    write().unwrap();
}
