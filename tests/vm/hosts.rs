//! Hosts with other CPUs, and the test that users run on their own.

use std::fs;

use crate::harness::{Host, SMALL};

/// QEMU's `max` has these, and its model of the first Zen has not.
const NEWER_FEATURES: [&str; 2] = ["clwb", "vaes"];

#[test]
fn a_snapshot_moves_to_a_newer_cpu_and_with_a_baseline_to_an_older_one() {
    let host = Host::isolated();
    let move_to = |cpu| {
        host.call("emulate --stop").succeeds();
        host.set_env("THAWBOX_EMULATED_HOST", &format!("cpu={cpu}"));
    };
    let start = |options: &str| {
        let vm = host.create(&format!("--cold --accel emulated {SMALL} {options}"));
        vm.start_counter();
        assert_eq!(vm.count(), 1);
        let flags = vm.sh("grep -m 1 ^flags /proc/cpuinfo");
        vm.call("pause ID").succeeds();
        (vm, move |name: &str| flags.split_whitespace().any(|flag| flag == name))
    };
    move_to("max");
    let (of_newer, has) = start("");
    assert!(
        NEWER_FEATURES.into_iter().all(&has)
            && !["mpx", "3dnow", "rdseed", "arch_capabilities"].into_iter().any(&has)
    );
    let (portable, has) = start("--cpu-baseline x86-64-v3");
    assert!(has("avx2") && !NEWER_FEATURES.into_iter().any(&has));

    move_to("EPYC");
    portable.call("resume ID").succeeds();
    assert_eq!(portable.count(), 2);
    assert_eq!(portable.sh("getconf LEVEL3_CACHE_SIZE | grep -c '^[1-9]'"), "1\n");
    portable.call("rm ID").succeeds();
    let refusal = of_newer.call("resume ID").fails("lacks the CPU features");
    assert!(
        NEWER_FEATURES.iter().all(|name| String::from_utf8_lossy(&refusal.stderr).contains(name)),
        "{refusal}"
    );
    host.call("run --cold --accel emulated --cpu-baseline x86-64-v4 -- true").fails("it lacks avx512f");
    let (of_older, _) = start("");

    move_to("max");
    for vm in [of_older, of_newer] {
        vm.call("resume ID").succeeds();
        assert_eq!(vm.count(), 2);
    }
}

#[test]
fn the_self_test_passes_and_leaves_nothing() {
    let host = Host::new();
    let checks = host.call("doctor --self-test --json").rows();
    let check = |name: &str| checks.iter().find(|check| check["name"] == name).expect(name);
    for name in ["host", "one vcpu", "several vcpus", "strict jail"] {
        assert_eq!(check(name)["health"], "ok", "{}", check(name));
    }
    assert!(check("warm start")["detail"].as_str().unwrap().ends_with("the promise of 100 ms"));
    assert_eq!(fs::read_dir(host.state("")).unwrap().count(), 0);
}

#[test]
fn the_apparmor_profile_names_the_programs_where_they_are() {
    let profile = Host::new().call("doctor --apparmor-profile").succeeds();
    assert!(profile.contains("/release/thawbox{,-vmm}\" flags=(unconfined) {\n  userns,"), "{profile}");
}
