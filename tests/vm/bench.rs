//! `thawbox bench` reports what it has measured. How fast that was is not for a test to judge.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::{Call, Host, Minio, SMALL};

/// Debian 12 has the first, and Debian 13 the second.
const VIRTIOFSD: [&str; 2] = ["/usr/lib/qemu/virtiofsd", "/usr/libexec/virtiofsd"];
const RCLONE: &str = "/usr/bin/rclone";
/// The scenario `save` needs more memory than [`SMALL`] has. The runs that move into the emulated host share a
/// base snapshot of this size there.
const MEDIUM: &str = "--memory 256m --disk 128m";

fn bench(host: &Host, size: &str, options: &str) -> Call {
    host.call(&format!("bench --runs 1 --json {size} {options}"))
}

/// One run has up to eight scenarios, and may build a base snapshot on a host that is itself emulated.
#[track_caller]
fn report_of(call: Call) -> Value {
    serde_json::from_str(&call.start().counting_as(4).exits(0).text()).unwrap()
}

fn results(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

/// For each row, the values of `keys` with spaces between them.
fn labels(report: &Value, keys: &[&str]) -> Vec<String> {
    let label = |row: &Value| keys.iter().map(|key| row[key].as_str().unwrap()).collect::<Vec<_>>().join(" ");
    results(report).iter().map(label).collect()
}

#[track_caller]
fn assert_all_measured(report: &Value) {
    assert!(results(report).iter().all(|row| row["p50"].as_f64() > Some(0.0)), "{report}");
}

/// The names of the targets in a list that have been judged.
fn judged<'a>(report: &'a Value, list: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for target in report[list].as_array().unwrap() {
        let Some(value) = target["value"].as_f64() else {
            assert_eq!(target["result"], "not measured");
            continue;
        };
        let result = if value <= target["limit"].as_f64().unwrap() { "met" } else { "MISSED" };
        assert_eq!(target["result"], result, "{target}");
        names.push(target["name"].as_str().unwrap());
    }
    names
}

#[track_caller]
fn row<'a>(report: &'a Value, scenario: &str, case: &str) -> &'a Value {
    results(report).iter().find(|row| row["scenario"] == scenario && row["case"] == case).unwrap()
}

/// Writes the stand-in to `firecracker` in the host's folder.
fn install_firecracker(host: &Host) {
    host.write("firecracker", include_str!("bench/firecracker.py"));
    fs::set_permissions(host.path("firecracker"), Permissions::from_mode(0o755)).unwrap();
}

/// These scenarios share a run, since under emulation each run may have to build a base snapshot of its own.
/// Only the emulated host is sure to have huge pages.
#[test]
#[ignore = "takes minutes"]
fn starts_and_operations_are_compared_with_firecracker_and_leave_nothing_behind() {
    let host = Host::new();
    install_firecracker(&host);
    host.write("vmlinux", "The stand-in only looks for it.");
    let options = "--accel emulated --scenario workload,warm,cold,concurrent,exec,stream,save,teardown \
        --heap 4m --concurrency 2 --firecracker firecracker --firecracker-kernel vmlinux --firecracker-age 0 \
        --svg chart.svg -- echo <&>";
    let report = report_of(bench(&host, MEDIUM, options));
    let workload = ["workload thawbox", "workload firecracker", "workload firecracker-2m"];
    let stream = ["stream thawbox", "stream firecracker", "stream firecracker-2m"];
    let expected = [
        &workload.repeat(4)[..],
        &["workload thawbox"; 4],
        &["warm thawbox", "file firecracker", "warm firecracker-2m"],
        &[
            "cold thawbox",
            "cold firecracker",
            "cold firecracker",
            "cold firecracker-2m",
            "cold firecracker-2m",
        ],
        &["concurrent thawbox", "concurrent firecracker", "exec thawbox"],
        &stream.repeat(2),
        &["save thawbox", "save firecracker", "teardown thawbox", "teardown firecracker"],
    ];
    assert_eq!(labels(&report, &["scenario", "subject"]), expected.concat());
    assert_eq!(results(&report)[0]["case"], "echo <&>");
    assert_all_measured(&report);
    for row in results(&report) {
        let samples = if row["scenario"] == "concurrent" { 2 } else { 1 };
        assert_eq!(row["samples"].as_array().unwrap().len(), samples, "{row}");
        assert!(row["p50"].as_f64() <= row["p99"].as_f64(), "{row}");
    }

    let warm = row(&report, "warm", "echo <&>");
    assert!(warm["counters"]["exits"].as_u64() > Some(0), "{warm}");
    assert_eq!(report["hardware_targets"][0]["value"], warm["p50"]);
    let save = row(&report, "save", "32 MiB dirtied");
    assert!(save["parts"]["held"].as_f64() > Some(0.0), "{save}");
    assert!(save["parts"]["held"].as_f64() <= save["p50"].as_f64(), "{save}");
    let expected = [
        "snapshot: start and request / Firecracker",
        "snapshot: start and read the heap / Firecracker",
        "time that a save holds the guest / Firecracker's diff snapshot",
        "warm start / Firecracker",
        "file streamed in, ms for each MiB",
        "file streamed out, ms for each MiB",
        "time to stream a file in / over Firecracker's vsock",
        "time to stream a file out / over Firecracker's vsock",
        "cold start / Firecracker with its recommended kernel",
    ];
    assert_eq!(judged(&report, "targets"), expected);
    assert_eq!(judged(&report, "share_targets"), [] as [&str; 0]);
    assert!(host.read("chart.svg").contains("echo &lt;&amp;&gt;"));
    assert_eq!(host.call("emulate -- cat /proc/sys/vm/nr_hugepages").succeeds(), "0\n");
    host.assert_no_sandboxes();
}

/// The host's memory moves with the other tests, so a copy's share of it may be anything.
#[test]
fn a_saved_workload_is_compared_with_the_default_start() {
    let host = Host::new();
    let options = "--scenario snapshot,fork,resume,copies,resave --heap 4m --resident 16m --forks 2";
    let report = report_of(bench(&host, MEDIUM, options));
    let expected = [
        "snapshot default start",
        "snapshot echo ready",
        "snapshot git --version",
        "snapshot request",
        "snapshot read the heap",
        "snapshot request, live",
        "snapshot read the heap, live",
        "snapshot echo ready, first time",
        "snapshot git --version, first time",
        "snapshot request, first time",
        "snapshot read the heap, first time",
        "fork default start",
        "fork into 1",
        "fork into 2",
        "fork into 1, first time",
        "resume default start",
        "resume resume",
        "resume resume, first time",
        "copies read the heap, each further copy",
        "resave 1 MiB changed, 1MiB resident",
        "resave 1 MiB changed, 16MiB resident",
    ];
    assert_eq!(labels(&report, &["scenario", "case"]), expected);
    for row in results(&report).iter().filter(|row| row["unit"] == "ms") {
        assert!(row["p50"].as_f64() > Some(0.0) && row["counters"]["exits"].as_u64() > Some(0), "{row}");
        assert!(row["counters"]["bytes_copied"].is_u64(), "{row}");
    }
    let expected = [
        "snapshot: start / default start",
        "snapshot: start and request / default start + live request",
        "snapshot: start and read the heap / default start + live read",
        "snapshot: host memory for each further copy, MiB",
        "fork / default start",
        "resume / default start",
    ];
    assert_eq!(judged(&report, "targets"), expected);
    host.assert_no_sandboxes();
    assert_eq!(host.snapshots(), [] as [Value; 0]);
}

#[test]
fn a_users_snapshot_is_timed_with_their_command_and_stays_as_it_was() {
    let host = Host::new();
    let original = host.create(SMALL);
    original.sh("echo kept > /tmp/note");
    original.save("mine");
    original.call("rm ID").succeeds();
    let stored = || {
        let blobs = fs::read_dir(host.state("blobs")).unwrap().map(|blob| blob.unwrap().file_name());
        (fs::read(host.state("snapshots/mine")).unwrap(), blobs.collect::<BTreeSet<_>>())
    };
    let before = stored();

    let report = report_of(bench(&host, SMALL, "--from mine --scenario snapshot -- cat /tmp/note"));
    let expected = [
        "default start",
        "echo ready",
        "request",
        "request, live",
        "echo ready, first time",
        "request, first time",
    ];
    assert_eq!(labels(&report, &["case"]), expected);
    assert_all_measured(&report);
    bench(&host, SMALL, "--from mine --scenario snapshot -- cat /tmp/missing").fails("cat /tmp/missing");

    assert!(stored() == before);
    assert_eq!(host.call("run --from mine -- cat /tmp/note").succeeds(), "kept\n");
    host.assert_no_sandboxes();
}

/// It runs on the emulated host, which has a `/dev/kvm` even if this machine has none.
#[test]
fn a_monitors_own_share_of_a_restore_and_a_save_is_compared_with_firecracker() {
    let host = Host::new();
    install_firecracker(&host);
    let script = r#"XDG_CACHE_HOME=$(mktemp -d -p /dev/shm); trap 'rm -rf "$XDG_CACHE_HOME"' EXIT
        "$0" bench --accel kvm --scenario native --runs 1 --json --firecracker firecracker"#;
    let report = report_of(host.call("emulate").sh(script).args([env!("CARGO_BIN_EXE_thawbox")]));
    let expected = [
        "thawbox restore",
        "firecracker restore",
        "thawbox save, 32 MiB dirtied",
        "firecracker save, 32 MiB dirtied",
    ];
    assert_eq!(labels(&report, &["subject", "case"]), expected, "{report}");
    assert_all_measured(&report);
    let expected =
        ["whole synced save, native / Firecracker", "monitor's own share of a restore, native / Firecracker"];
    assert_eq!(judged(&report, "targets"), expected);
}

/// virtiofsd needs root, which every user is on the emulated host.
#[test]
#[ignore = "takes minutes"]
fn a_volume_has_four_rates_beside_those_of_qemu_with_virtiofsd() {
    let virtiofsd = VIRTIOFSD.into_iter().find(|path| fs::exists(path).unwrap()).expect("install virtiofsd");
    let options = format!("--accel emulated --scenario shares --small-files 5 --virtiofsd {virtiofsd}");
    let report = report_of(bench(&Host::new(), MEDIUM, &options));
    let large = ["thawbox MiB/s", "qemu MiB/s"];
    let small = ["thawbox files/s", "qemu files/s"];
    assert_eq!(labels(&report, &["subject", "unit"]), [large, large, small, small].concat());
    assert_all_measured(&report);
    assert_eq!(judged(&report, "share_targets").len(), 4);
}

/// The machine's totals move with the other tests, so only the supervisor's part is sure to be positive.
#[test]
fn an_idle_sandboxs_memory_includes_its_supervisor_with_and_without_a_server() {
    let report = report_of(bench(&Host::new(), MEDIUM, "--scenario memory --idle 1"));
    assert_eq!(labels(&report, &["case", "unit"]), ["each of 1 MiB", "each of 1 in a server MiB"]);
    for row in results(&report) {
        assert!(row["parts"]["supervisor"].as_f64() > Some(0.0), "{row}");
        let parts: f64 = row["parts"].as_object().unwrap().values().map(|part| part.as_f64().unwrap()).sum();
        assert!((parts - row["p50"].as_f64().unwrap()).abs() < 1e-6, "{row}");
    }
}

/// With 100 stored, garbage is collected in the background, as it is with thousands.
#[test]
fn operations_are_timed_with_few_and_with_many_sandboxes_stored() {
    let host = Host::new();
    let report = report_of(bench(&host, SMALL, "--scenario stored --stored 100"));
    let mut expected = Vec::new();
    for operation in ["create", "open", "remove", "resume", "remove paused", "remove resumed"] {
        expected.extend([5, 100].map(|count| format!("{operation}, {count} stored")));
    }
    expected.extend([500, 10_000].map(|count| format!("audit tail, {count} records")));
    assert_eq!(labels(&report, &["case"]), expected);
    assert_all_measured(&report);
    host.assert_no_sandboxes();
}

#[test]
#[ignore = "takes minutes"]
fn an_s3_mount_has_five_rates_with_their_requests_beside_those_of_rclone_and_is_left_empty() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let options = format!("--scenario s3 --rclone {RCLONE} {}", minio.user("alice"));
    let report = report_of(bench(&host, SMALL, &options));
    assert_eq!(labels(&report, &["subject"]), ["thawbox", "rclone"].repeat(5));
    assert_all_measured(&report);
    assert!(results(&report).iter().all(|row| row["parts"]["requests"].as_f64() > Some(1.0)), "{report}");
    assert_eq!(minio.keys(""), [] as [String; 0]);
}

#[test]
fn the_network_has_two_rates_and_a_latency() {
    let report = report_of(bench(&Host::new(), SMALL, "--scenario network"));
    assert_eq!(labels(&report, &["unit"]), ["MiB/s", "MiB/s", "ms"]);
    assert_all_measured(&report);
}

#[test]
fn a_start_from_a_pool_is_timed_with_and_without_a_shell() {
    let report = report_of(bench(&Host::new(), SMALL, "--scenario pool -- echo it's"));
    assert_eq!(labels(&report, &["case"]), ["bash -l -c: echo it's", "echo it's"]);
    let rows = results(&report);
    assert!(rows.iter().all(|row| row["p50"].as_f64() > row["parts"]["create"].as_f64()), "{report}");
    assert_eq!(report["targets"].as_array().unwrap().last().unwrap()["value"], rows[0]["p50"]);
}

#[test]
fn a_benchmark_refuses_settings_that_it_cannot_keep_to() {
    let host = Host::new();
    host.call("bench --name one").fails("name");
    host.call("bench --from mine --scenario warm").fails("--from");
    host.call("bench --from s3://bucket/mine").fails("pull");
    host.call("bench --firecracker-kernel missing").exits(125).says("--firecracker");
    host.call("bench --scenario sprint").exits(125).says("warm");
    host.call("bench --virtiofsd missing").fails("missing");
    host.call("bench --qemu missing").exits(125).says("--virtiofsd");
}
