//! The jail of a real monitor, and the limits on it.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::{Host, MIB, Monitor, SMALL, eventually, proc_field};

#[test]
fn every_thread_of_a_monitor_is_confined_and_it_holds_only_what_it_needs() {
    let host = Host::new();
    host.write("share/file", "shared");
    for (options, threads) in
        [("--no-shared-pages", "pager stream vcpu"), ("-v share:/share", "stream vcpu volumes")]
    {
        let vm = host.create(&format!("--jail strict --memory-backend uffd {options}"));
        vm.record(json!({ "event": "start", "jail": "strict", "jail_lacks": null }));
        let monitor = Monitor::of(&vm);
        let statuses = monitor.inspect("for task in task/*; do cat $task/status; echo =; done");
        let mut names = BTreeSet::new();
        for status in statuses.split_terminator("=\n") {
            let field =
                |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).expect(status).trim();
            assert_eq!(
                [field("Seccomp:"), field("Seccomp_filters:"), field("NoNewPrivs:")],
                ["2", "1", "1"],
                "{status}"
            );
            assert_eq!([field("CapPrm:"), field("CapAmb:")], ["0000000000000000"; 2], "{status}");
            assert!(field("Uid:").split('\t').take(3).all(|id| id != "0"), "{status}");
            // A table that grows under threads waits for a grace period. KVM's own thread has none.
            assert!(field("FDSize:") == "1024" || field("Name:").starts_with("kvm-"), "{status}");
            names.insert(field("Name:"));
        }
        assert!(threads.split(' ').all(|name| names.contains(name)), "{names:?}");

        for line in monitor.inspect("for fd in fd/*; do echo $(stat -c %A $fd) $(readlink $fd); done").lines()
        {
            let (mode, file) = line.split_once(' ').unwrap();
            let is_kernels = ["socket:", "anon_inode:", "/proc/"].iter().any(|start| file.starts_with(start));
            let is_own = file.contains("/blobs/")
                || file.contains("/copies/") && !mode.contains('w')
                || file.ends_with(" (deleted)")
                || ["/0", "/fdinfo"].iter().any(|end| file.ends_with(end));
            assert!(is_kernels || is_own, "it holds {line}");
        }
        if options.starts_with("-v") {
            assert_eq!(monitor.inspect("ls root root/0"), "root:\n0\nproc\n\nroot/0:\nfile\n");
        }
    }
}

#[test]
fn after_setup_the_doctor_is_content_and_names_each_layer() {
    let host = Host::new();
    assert_eq!(host.call("setup").succeeds(), "");
    host.call("doctor").succeeds();
    let checks = host.call("doctor --json").rows();
    let detail =
        |name: &str| checks.iter().find(|check| check["name"] == name).expect(name)["detail"].to_string();
    for layer in ["seccomp", "landlock", "identity", "mounts"] {
        assert!(detail(layer).starts_with("\"in force"), "{}", detail(layer));
    }
    // Only the emulated host is sure to delegate one.
    let is_emulated = checks.iter().any(|check| check["name"] == "emulated host");
    assert!(!is_emulated || detail("qemu jail").starts_with("\"in force"));
    assert!(
        detail("cgroup").starts_with("\"in force")
            || !is_emulated && detail("cgroup").contains("systemd-run")
    );
}

/// On the emulated host, since the real one need not delegate a cgroup.
#[test]
fn the_host_holds_a_sandbox_to_its_cpu_memory_and_threads() {
    let host = Host::new();
    host.write("box.yaml", "accel: emulated\njail: strict\nlimits: { cpu: 0.25, memory: 48MiB, tasks: 8 }\n");
    host.call("run --config box.yaml --cpus 2 -- true").fails("limits.tasks must be from 9");
    // With a volume it has all its threads, and the least that is accepted must do for them.
    host.write("share/file", "shared");
    let vm = host.create("--config box.yaml -v share:/share");
    assert_eq!(vm.sh("cat /share/file"), "shared");
    let script =
        r#"cd /sys/fs/cgroup$(cut -d: -f3 cgroup); cat cpu.max memory.max pids.max pids.events cpu.stat"#;
    let monitor = Monitor::of(&vm);
    assert!(monitor.inspect(script).starts_with(&format!("25000 100000\n{}\n8\nmax 0\n", 48 * MIB)));

    let spinner = vm.detach("while :; do :; done");
    let throttled = || proc_field(&monitor.inspect(script).replace(' ', ":"), "nr_throttled").unwrap();
    let before = throttled();
    eventually("the sandbox is held back", || throttled() > before);
    vm.call(&format!("kill ID {spinner}")).succeeds();

    vm.exec("").sh("head -c 64M /dev/zero >/dev/shm/ballast").fails("limits.memory");
    assert_eq!(host.call("run --accel emulated -- echo alive").succeeds(), "alive\n");
}

#[test]
fn with_sharing_off_a_monitor_maps_no_file_that_another_could() {
    let host = Host::new();
    let mapped = |options: &str| {
        let vm = host.create(&format!("{SMALL} {options}"));
        vm.sh("echo kept >note");
        (
            Monitor::of(&vm)
                .inspect("grep -v ' 00:00 ' maps | grep -v anon_inode | wc -l")
                .trim()
                .parse::<u32>()
                .unwrap(),
            vm,
        )
    };
    let ((shared, _), (private, vm)) = (mapped(""), mapped("--no-shared-pages"));
    let own = Monitor::of(&vm).inspect(r#"grep -c "$(readlink exe)" maps"#);
    assert!(
        private.to_string() == own.trim() && shared > private,
        "{shared} and {private} files, {own} its own"
    );
    vm.save("private");
    assert_eq!(host.call("run --from private -- cat note").succeeds(), "kept\n");
    host.call("run --no-shared-pages --memory-backend file -- true").fails("needs uffd");
}

#[test]
fn the_example_configs_work() {
    let host = Host::new();
    for name in ["development", "staging", "production"] {
        let example = format!("{}/../examples/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        // The limits need a delegated cgroup, which the emulated host has. The default size needs no new base snapshot.
        let run = host.call("run --accel emulated --cpus 1 --memory 2g --disk 10g --config").args([example]);
        assert_eq!(run.sh("echo ready").succeeds(), "ready\n", "{name}");
    }
}
