//! Machine shapes, kernels and boots that fail.

use crate::harness::{Host, MIB, Monitor, SMALL, TWO_CPUS, eventually, proc_field, store};

#[test]
fn a_warm_machine_has_the_size_that_was_asked_for() {
    let host = Host::new();
    for (options, cpus, memory, disk) in
        [("", 1, 2048, 10240), (SMALL, 1, 64, 128), (TWO_CPUS, 2, 2048, 10240)]
    {
        let vm = host.create(options);
        let sizes = vm.sh("nproc; cat /sys/block/vda/size");
        assert_eq!(sizes, format!("{cpus}\n{}\n", disk * MIB / 512));
        let usable = proc_field(&vm.sh("cat /proc/meminfo"), "MemTotal").unwrap();
        assert!((memory * MIB / 2..memory * MIB).contains(&usable), "{usable} bytes of {memory} MiB");
    }
}

#[test]
fn all_of_32_cpus_run_commands() {
    let script = "for cpu in $(seq 0 31); do taskset -c $cpu true || exit; done; nproc";
    let host = Host::new();
    assert_eq!(
        host.call("run --cold --cpus 32 --memory 256m --boot-timeout 3m").sh(script).succeeds(),
        "32\n"
    );
}

#[test]
fn memory_past_the_hole_below_4_gib_is_usable_and_is_saved() {
    let host = Host::new();
    let vm = host.create("--cold --memory 5GiB --boot-timeout 3m");
    assert!(proc_field(&vm.sh("cat /proc/meminfo"), "MemTotal").unwrap() > 4608 * MIB);
    // Linux hands out its highest zone first.
    let digest = vm.sh("head -c 4M /dev/urandom >/dev/shm/high; md5sum /dev/shm/high");
    vm.save("large");
    assert_eq!(host.call("run --from large -- md5sum /dev/shm/high").succeeds(), digest);
}

#[test]
fn impossible_shapes_are_refused() {
    let host = Host::new();
    for (options, subject) in [("--cpus 0", "CPU"), ("--cpus 33", "CPU"), ("--memory 32m", "memory")] {
        let outcome = host.call(&format!("run {options} -- true")).exits(125);
        let message = String::from_utf8_lossy(&outcome.stderr).to_lowercase();
        assert!(message.contains(&subject.to_lowercase()), "{outcome}");
    }
    host.assert_no_sandboxes();
}

#[test]
fn a_researcher_chooses_the_kernel_and_its_arguments_and_reads_the_console() {
    let host = Host::new();
    host.call("setup").succeeds();
    std::fs::copy(store::newest_kernel(), host.path("vmlinux")).unwrap();
    let run = host.call(&format!("run --cold {SMALL} --kernel vmlinux -u root --report r"));
    let script = "echo '<0>for the console' >/dev/kmsg; cat /proc/cmdline";
    let arguments = run.args(["--kernel-args", "trial.one=1 trial.two=2"]).sh(script).succeeds();
    assert!(arguments.contains("trial.one=1 trial.two=2"), "{arguments}");
    assert!(host.console().contains("for the console"));
    let report = host.json("r");
    assert!(report["start"] == "cold" && report["memory_backend"].is_null(), "{report}");
}

#[test]
fn a_kernel_that_is_not_one_is_refused() {
    let host = Host::new();
    host.write("novel", "It was a dark and stormy night. ".repeat(100));
    host.call("run --cold --kernel novel -v novel:/novel -- true").fails("cannot load the kernel");
    host.call("run --cold --kernel absent -- true").fails("absent");
    host.call("setup --kernel-config absent.config").fails("absent.config");
    host.assert_no_sandboxes();
}

#[test]
fn a_panic_ends_in_an_error_that_quotes_the_console() {
    let host = Host::new();
    host.call(&format!("run --cold {SMALL} --kernel-args rdinit=/missing -- true")).fails("Kernel panic");
    host.assert_no_sandboxes();
}

#[test]
fn a_boot_that_hangs_ends_in_an_error() {
    let host = Host::new();
    let create = host.call(&format!("create --cold {SMALL} --boot-timeout 3s"));
    create.args(["--kernel-args", "rdinit=/missing rootdelay=3600"]).fails("did not boot");
    host.assert_no_sandboxes();
}

#[test]
fn only_touched_memory_costs_anything_and_freed_memory_returns() {
    let host = Host::new();
    let vm = host.create("--cold");
    let monitor = Monitor::of(&vm);
    let idle = monitor.memory();
    assert!(idle < 256 * MIB, "an idle guest takes {idle} bytes");

    vm.sh("head -c 128M /dev/zero >/dev/shm/ballast");
    let loaded = monitor.memory();
    assert!(loaded > idle + 64 * MIB, "128 MiB took the monitor from {idle} to {loaded} bytes");
    vm.sh("rm /dev/shm/ballast");
    eventually("the memory returns", || monitor.memory() < loaded - 48 * MIB);

    vm.call("pause ID").succeeds();
    monitor.await_end();
}
