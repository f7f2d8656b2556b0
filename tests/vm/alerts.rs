//! `stats`, and the alerts that are raised from the same measurements.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;

use crate::harness::{Host, MIB, SMALL, Servers, eventually};

/// Returns the URL of a webhook, and what has been posted to it.
fn webhook() -> (String, Arc<Mutex<Vec<Value>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let posts = Arc::<Mutex<Vec<Value>>>::default();
    let url = format!("http://{}/hook-password", listener.local_addr().unwrap());
    let received = posts.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            let head: Vec<_> =
                stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            received
                .lock()
                .unwrap()
                .push(serde_json::from_reader(stream.by_ref().take(length.unwrap())).unwrap());
            stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n").unwrap();
        }
    });
    (url, posts)
}

#[test]
fn stats_follow_what_the_guest_does_and_each_threshold_raises_its_alert() {
    let (host, (url, posts)) = (Host::new(), webhook());
    let raw = Servers::start(&host);
    host.write("out/keep", "");
    let alerts = "cpu: 1%, cpu_for: 1s, memory: 30%, disk: 5%, command_time: 1s, io: 4MiB, egress: 100KiB, interval: 500ms";
    let volume = "{ source: out, target: /out, quota: 2MiB }";
    host.write("box.yaml", format!("alerts: {{ {alerts}, webhook: '{url}' }}\nvolumes: [{volume}]\n"));
    let vm =
        host.create(&format!("{SMALL} --config box.yaml {} --allow api.test:{}", Servers::HOSTS, raw.raw));
    let stats = || host.call("stats --json").rows().remove(0);
    let before = stats();

    // The greeting is read, since a close with unread input is a reset, which drops what is still unsent.
    let script = format!(
        "head -c 20M /dev/zero >/dev/shm/ballast; head -c 8M /dev/zero >big; sync; head -c 1M big >/out/part
         exec 3<>/dev/tcp/api.test/{}; read -r <&3; head -c 200K big >&3; exec 3>&-
         true >/dev/tcp/other.test/80; while :; do :; done",
        raw.raw
    );
    let client = vm.exec("").args(["--", "bash", "-c", &script]).start();
    let wanted = BTreeSet::from(
        ["command_time", "cpu", "denied", "disk", "egress", "io", "memory", "quota"]
            .map(Value::from)
            .map(|kind| kind.to_string()),
    );
    let kinds = |alerts: &[Value]| {
        alerts
            .iter()
            .filter(|alert| alert["message"].is_string())
            .map(|alert| alert["alert"].to_string())
            .collect::<BTreeSet<_>>()
    };
    eventually("every alert is posted", || kinds(&posts.lock().unwrap()) == wanted);
    assert_eq!((kinds(&vm.audit()), &posts.lock().unwrap()[0]["sandbox"]), (wanted, &vm.id.as_str().into()));

    let after = stats();
    let growth = |key: &str| after[key].as_u64().unwrap() - before[key].as_u64().unwrap();
    assert!(
        growth("memory") > 16 * MIB && growth("disk") >= 8 * MIB && growth("written") >= 9 * MIB,
        "{before} {after}"
    );
    assert!(
        growth("sent") > 100 << 10 && after["cpu_seconds"].as_f64() > before["cpu_seconds"].as_f64(),
        "{after}"
    );
    assert!(
        after["quotas"][0]["target"] == "/out" && after["quotas"][0]["used"].as_u64() > Some(MIB),
        "{after}"
    );
    assert!(vm.call("stats ID").succeeds().contains(" / 64MiB"));
    assert!(!vm.call("audit ID").succeeds().contains("hook-password"));
    vm.call("rm ID").succeeds();
    client.fails("alert: over 5% of the quota of /out, 2MiB, is in use");
}

#[test]
fn the_alert_of_a_run_that_ends_at_once_is_delivered_or_recorded_as_lost() {
    let (host, (url, posts)) = (Host::new(), webhook());
    let run = |url: &str| {
        host.write("box.yaml", format!("alerts: {{ io: 1KiB, webhook: '{url}' }}"));
        host.call("run --config box.yaml").sh("getent hosts denied.test; echo >note; sync").exits(0)
    };
    run(&url).says("blocked denied.test");
    assert_eq!(posts.lock().unwrap()[0]["alert"], "denied");

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", mute.local_addr().unwrap());
    thread::spawn(move || mute.incoming().for_each(drop));
    run(&url).says("did not reach the webhook").says("alert: over 1KiB was read and written");
    assert!(!Servers::events(&host, "undelivered").is_empty());
}
