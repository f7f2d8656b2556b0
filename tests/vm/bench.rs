//! `thawbox bench` reports what it has measured. How fast that was is not for a test to judge.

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

#[track_caller]
fn report_of(call: Call) -> Value {
    serde_json::from_str(&call.succeeds()).unwrap()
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

/// Which targets in a list have a value.
fn judged(report: &Value, list: &str) -> Vec<bool> {
    let targets = report[list].as_array().unwrap();
    assert!(targets.iter().all(|target| target["limit"].is_number()), "{report}");
    targets.iter().map(|target| target["value"].is_number()).collect()
}

/// Writes the stand-in to `firecracker` in the host's folder.
fn install_firecracker(host: &Host) {
    host.write("firecracker", include_str!("bench/firecracker.py"));
    fs::set_permissions(host.path("firecracker"), Permissions::from_mode(0o755)).unwrap();
}

/// These scenarios share a run, since under emulation each run may have to build a base snapshot of its own.
#[test]
fn starts_and_operations_are_compared_with_firecracker_and_leave_nothing_behind() {
    let host = Host::new();
    install_firecracker(&host);
    let options = "--scenario warm,cold,concurrent,exec,save,fork,teardown --concurrency 2 \
        --firecracker firecracker --svg chart.svg -- echo <&>";
    let report = report_of(bench(&host, MEDIUM, options));
    let expected = [
        "warm thawbox",
        "file firecracker",
        "cold thawbox",
        "cold firecracker",
        "concurrent thawbox",
        "concurrent firecracker",
        "exec thawbox",
        "save thawbox",
        "save firecracker",
        "fork thawbox",
        "teardown thawbox",
        "teardown firecracker",
    ];
    assert_eq!(labels(&report, &["scenario", "subject"]), expected);
    assert_all_measured(&report);
    for row in results(&report) {
        let samples = if row["scenario"] == "concurrent" { 2 } else { 1 };
        assert_eq!(row["samples"].as_array().unwrap().len(), samples, "{row}");
        assert!(row["unit"] == "ms" && row["p50"].as_f64() <= row["p99"].as_f64(), "{row}");
    }

    let warm = &results(&report)[0];
    assert!(warm["counters"]["exits"].as_u64() > Some(0), "{warm}");
    assert_eq!(report["hardware_targets"][0]["value"], warm["p50"]);
    assert_eq!(judged(&report, "targets"), [true, false, true, true, false, false, false]);
    assert_eq!(judged(&report, "share_targets"), [false; 4]);
    assert!(host.read("chart.svg").contains("echo &lt;&amp;&gt;"));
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
    assert_eq!(judged(&report, "targets"), [false, true, false, false, false, false, false]);
}

/// virtiofsd needs root, which every user is on the emulated host.
#[test]
fn a_volume_has_four_rates_beside_those_of_qemu_with_virtiofsd() {
    let virtiofsd = VIRTIOFSD.into_iter().find(|path| fs::exists(path).unwrap()).expect("install virtiofsd");
    let options = format!("--accel emulated --scenario shares --small-files 5 --virtiofsd {virtiofsd}");
    let report = report_of(bench(&Host::new(), MEDIUM, &options));
    let large = ["thawbox MiB/s", "qemu MiB/s"];
    let small = ["thawbox files/s", "qemu files/s"];
    assert_eq!(labels(&report, &["subject", "unit"]), [large, large, small, small].concat());
    assert_all_measured(&report);
    assert_eq!(judged(&report, "share_targets"), [true; 4]);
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
    assert_eq!(report["targets"][6]["value"], rows[0]["p50"]);
}

#[test]
fn a_benchmark_refuses_settings_that_it_cannot_keep_to() {
    let host = Host::new();
    host.call("bench --name one").fails("name");
    host.call("bench --scenario sprint").exits(125).says("warm");
    host.call("bench --virtiofsd missing").fails("missing");
    host.call("bench --qemu missing").exits(125).says("--virtiofsd");
}
