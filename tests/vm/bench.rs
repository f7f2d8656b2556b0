//! `thawbox bench` reports what it has measured. How fast that was is not for a test to judge.

use serde_json::Value;

use crate::harness::{Host, Minio, SMALL};

/// These scenarios share a run, since under emulation each run may have to build a template of its own.
#[test]
fn a_benchmark_reports_samples_percentiles_and_targets_and_leaves_nothing_behind() {
    let host = Host::new();
    let line = format!(
        "bench {SMALL} --scenario warm,concurrent,exec,shares --runs 1 --concurrency 2 --json --svg chart.svg"
    );
    let report: Value =
        serde_json::from_str(&host.call(&line).args(["--", "echo", "<&>"]).succeeds()).unwrap();
    let results = report["results"].as_array().unwrap();
    let counts: Vec<_> = results
        .iter()
        .map(|row| (row["scenario"].as_str().unwrap(), row["samples"].as_array().unwrap().len()))
        .collect();
    assert_eq!(counts, [&[("warm", 1), ("concurrent", 2), ("exec", 1)][..], &[("shares", 1); 4]].concat());
    let units: Vec<_> = results.iter().map(|row| row["unit"].as_str().unwrap()).collect();
    assert_eq!(units, ["ms", "ms", "ms", "MiB/s", "MiB/s", "files/s", "files/s"]);
    assert!(results.iter().all(|row| row["p50"].as_f64() > Some(0.0)), "{report}");

    let (warm, concurrent) = (&results[0], &results[1]);
    assert!(concurrent["p50"].as_f64() <= concurrent["p99"].as_f64(), "{concurrent}");
    assert!(warm["counters"]["exits"].as_u64() > Some(0), "{warm}");
    assert_eq!(report["hardware_targets"][0]["value"], warm["p50"]);
    for (list, count) in [("targets", 7), ("share_targets", 4)] {
        let targets = report[list].as_array().unwrap();
        assert_eq!(targets.len(), count);
        assert!(targets.iter().all(|target| target["value"].is_null() && target["limit"].is_number()));
    }
    assert!(host.read("chart.svg").contains("echo &lt;&amp;&gt;"));
    host.assert_no_sandboxes();
}

#[test]
fn an_s3_mount_has_five_rates_with_their_requests_and_is_left_empty() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let line = format!("bench {SMALL} --scenario s3 --runs 1 --json {}", minio.user("alice"));
    let report: Value = serde_json::from_str(&host.call(&line).succeeds()).unwrap();
    let results = report["results"].as_array().unwrap();
    let is_measured =
        |row: &&Value| row["p50"].as_f64() > Some(0.0) && row["parts"]["requests"].as_f64() > Some(1.0);
    assert_eq!(results.iter().filter(is_measured).count(), 5, "{report}");
    assert_eq!(minio.keys(""), [] as [String; 0]);
}

#[test]
fn the_network_has_two_rates_and_a_latency() {
    let line = format!("bench {SMALL} --scenario network --runs 1 --json");
    let report: Value = serde_json::from_str(&Host::new().call(&line).succeeds()).unwrap();
    let measured = report["results"].as_array().unwrap().iter().filter(|row| row["p50"].as_f64() > Some(0.0));
    assert_eq!(measured.map(|row| &row["unit"]).collect::<Vec<_>>(), ["MiB/s", "MiB/s", "ms"]);
}

#[test]
fn a_start_from_a_pool_is_timed_with_and_without_a_shell() {
    let line = format!("bench {SMALL} --scenario pool --runs 1 --json -- echo it's");
    let report: Value = serde_json::from_str(&Host::new().call(&line).succeeds()).unwrap();
    let results = report["results"].as_array().unwrap();
    let measured = results.iter().filter(|row| row["p50"].as_f64() > row["parts"]["create"].as_f64());
    assert_eq!(measured.map(|row| &row["case"]).collect::<Vec<_>>(), ["bash -l -c: echo it's", "echo it's"]);
    assert_eq!(report["targets"][6]["value"], results[0]["p50"]);
}

#[test]
fn a_benchmark_refuses_settings_that_it_cannot_keep_to() {
    let host = Host::new();
    host.call("bench --name one").fails("name");
    host.call("bench --scenario sprint").exits(125).says("warm");
    host.call("bench --virtiofsd missing").fails("missing");
    host.call("bench --qemu missing").exits(125).says("--virtiofsd");
}
