//! What the audit log records, and that it can be relied on.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Host, Sandbox, Servers, eventually, store};

fn events(vm: &Sandbox) -> Vec<String> {
    vm.audit().iter().map(|record| record["event"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_whole_life_is_recorded_and_outlasts_the_sandbox() {
    let host = Host::new();
    host.write("share/old", "text");
    let vm = host.create("--name witness -v share:/share");
    let follower = vm.call("audit --follow ID").start();
    let script = "cat old; echo more >>old; mv old new; : >other; rm new; echo oops >&2; exit 3";
    vm.exec("-w /share -u root -e COLOUR=blue").sh(script).exits(3);
    follower.prints("exit_code=3");
    vm.call("cp share/other ID:copy").succeeds();
    vm.call("cp share/other ID:/etc/shadow").fails("");
    vm.call("exec ID -- absent").exits(127);
    vm.call("policy ID --allow api.test:443").succeeds();
    let waiter = vm.exec("-d").sh("echo waiting; sleep 1000").succeeds();
    vm.call(&format!("kill -s CONT ID {waiter}")).succeeds();
    vm.call("pause ID").succeeds();
    vm.call("audit --verify ID").succeeds();
    vm.call("resume ID").succeeds();
    vm.call("audit --verify ID").succeeds();
    vm.call("rm ID").succeeds();

    let command =
        json!({ "event": "command", "source": "supervisor", "argv": ["sh", "-c", script], "dir": "/share" });
    let command = vm.record(command);
    assert!(command["user"] == "root" && command["env"] == json!(["COLOUR"]), "{command}");
    let exit =
        vm.record(json!({ "event": "exit", "source": "guest", "command": command["seq"], "exit_code": 3 }));
    assert!(exit["stdout"] == "text" && exit["stderr"] == "oops\n" && exit["duration_ms"].is_u64(), "{exit}");
    for (op, name) in
        [("read", "old"), ("write", "old"), ("rename", "old"), ("create", "other"), ("delete", "new")]
    {
        let file = vm.record(
            json!({ "event": "file", "source": "monitor", "op": op, "path": format!("/share/{name}") }),
        );
        assert!(
            file["seq"].as_u64() < exit["seq"].as_u64() && (op != "rename" || file["to"] == "/share/new"),
            "{file}"
        );
    }
    for (path, fails) in [("copy", false), ("/etc/shadow", true)] {
        let transfer = vm.record(json!({ "event": "transfer", "direction": "in", "path": path }));
        assert_eq!(vm.record(json!({ "transfer": transfer["seq"] }))["error"].is_string(), fails);
    }
    vm.record(json!({ "event": "policy", "allow": [{ "host": "api.test:443", "inspect": false }] }));
    let waiter: u32 = waiter.trim().parse().unwrap();
    vm.record(json!({ "event": "signal", "source": "supervisor", "pid": waiter, "signal": 18 }));
    vm.record(json!({ "pid": waiter, "error": "the sandbox ended first" }));
    let mut life = events(&vm);
    life.retain(|event| ["create", "start", "pause", "end"].contains(&event.as_str()));
    assert_eq!(life, ["create", "start", "pause", "start", "end"]);

    let whole = host.call("audit witness").succeeds();
    assert_eq!(follower.exits(0).text(), whole);
    let tail = host.call("audit --tail 2 witness").succeeds();
    assert!(tail.lines().count() == 2 && whole.ends_with(&tail), "{tail}");
    assert_eq!(host.call("audit --json").rows()[0]["id"], vm.id);
    host.call("audit stranger").fails("no audit log");
}

#[test]
fn each_log_keeps_as_much_output_as_its_settings_say_and_for_as_long() {
    let host = Host::new();
    let run = |settings: &str| {
        host.write("box.yaml", format!("audit: {{ {settings} }}"));
        host.call("run --config box.yaml --report r -- echo words").succeeds();
        host.sandbox(host.json("r")["sandbox"].as_str().unwrap())
    };
    let brief = run("retention: 1h, output: 2");
    let lasting = run("retention: none, output: 0");
    brief.record(json!({ "stdout": "wo", "stdout_bytes": 6 }));
    lasting.record(json!({ "stdout": null, "stdout_bytes": 6 }));

    // The folder's other file has the time of the last pruning.
    for path in store::entries(&host.state("audit")) {
        File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(25 * 3600)).unwrap();
    }
    let latest = run("");
    latest.record(json!({ "event": "create", "retention_seconds": 30 * 24 * 3600 }));
    brief.call("audit ID").fails("no audit log");
    lasting.call("audit --verify ID").succeeds();
}

#[test]
fn a_command_with_no_client_is_followed_to_its_end_and_not_held_back() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("mkfifo go");
    let pid = vm.detach("echo first; read _ <go; head -c 3000000 /dev/zero; exit 7");
    let client = vm.exec("").sh("echo left; read _ <go; echo behind; kill -s KILL $$").start();
    client.prints("left");
    drop(client);
    eventually("both commands end", || {
        vm.sh("echo 1<>go");
        events(&vm).iter().filter(|event| *event == "command").count()
            == vm.audit().iter().filter(|record| record["exit_code"].is_u64()).count()
    });
    let exit = vm.record(json!({ "pid": pid, "exit_code": 7, "stdout_bytes": 3_000_006 }));
    assert_eq!(exit["stdout"], format!("first\n{}", "\0".repeat(4090)));
    vm.record(json!({ "exit_code": 137, "reason": "signal", "stdout": "left\nbehind\n" }));
    for verb in ["pause", "resume", "rm"] {
        vm.call(&format!("{verb} ID")).succeeds();
    }
    assert_eq!(vm.audit().iter().filter(|record| record["pid"] == pid).count(), 1);
}

#[test]
fn what_a_guest_does_on_a_volume_is_recorded_up_to_its_very_end() {
    let host = Host::new();
    fs::create_dir(host.path("share")).unwrap();
    let vm = host.create("-v share:/share");
    vm.detach("n=0; while :; do n=$((n + 1)); : >/share/$n; done");
    eventually("it is under way", || host.path("share/3").exists());
    vm.call("rm ID").succeeds();
    let recorded = vm.audit().iter().filter(|record| record["op"] == "create").count();
    assert_eq!(recorded, fs::read_dir(host.path("share")).unwrap().count());
}

#[test]
fn verify_finds_an_edited_removed_or_reordered_record() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("echo innocent");
    let path = vm.log_path();
    let check = || {
        let whole = fs::read_to_string(&path).unwrap();
        let lines: Vec<_> = whole.split_inclusive('\n').collect();
        let pick = |order: &[usize]| order.iter().map(|index| lines[*index]).collect::<String>();
        for (altered, cause) in [
            (whole.replace("innocent", "harmless"), "line 3 does not match"),
            (pick(&[0, 1, 3]), "line 3 holds record 4"),
            (pick(&[0, 2, 1, 3]), "line 2 holds record 3"),
            (lines[..lines.len() - 1].concat(), "removed from the end"),
        ] {
            fs::write(&path, altered).unwrap();
            vm.call("audit --verify ID").fails(cause);
        }
        fs::write(&path, &whole).unwrap();
        assert!(vm.call("audit --verify ID").succeeds().starts_with(&format!("{} records", lines.len())));
    };
    check();
    let supervisor = vm.supervisor();
    supervisor.signal(Signal::KILL);
    eventually("the supervisor ends", || supervisor.has_ended());
    vm.record(json!({ "event": "end", "reason": "its supervisor died" }));
    check();
}

#[test]
fn secrets_are_redacted_and_a_guest_can_neither_forge_a_record_nor_reach_the_terminal() {
    let host = Host::new();
    host.write("share/keep", "");
    host.set_env("MODEL", "the-operators-own");
    let script = r#"echo $SERVICE_TOKEN the-operators-own; printf '\033[2J\233"}\n{"seq":9}\n   9 end\r' | tee "/share/$(printf '\033]0;x\n"')""#;
    let run = host
        .call("run --report r -v share:/share --secret MODEL@api.test -e SERVICE_TOKEN=given-by-the-client");
    assert!(run.sh(script).succeeds().contains("given-by-the-client"));

    let vm = host.sandbox(host.json("r")["sandbox"].as_str().unwrap());
    assert_eq!(events(&vm), ["create", "start", "command", "file", "exit", "end"]);
    assert!(
        vm.record(json!({ "event": "exit" }))["stdout"]
            .as_str()
            .unwrap()
            .starts_with("[redacted] [redacted]\n\x1b[2J")
    );
    for shown in [vm.call("audit ID").succeeds(), host.read(&format!("home/audit/{vm}.jsonl"))] {
        assert_eq!(shown.lines().count(), 6, "{shown}");
        assert!(shown.chars().all(|next| next == '\n' || !next.is_control()), "{shown:?}");
        assert!(!shown.contains("given-by") && !shown.contains("operators-own"), "{shown}");
    }
}

#[test]
fn while_the_log_cannot_be_written_new_work_is_refused_and_afterwards_nothing_is_missing() {
    let host = Host::new();
    host.write("share/file", "text");
    let Servers { raw, .. } = &Servers::start(&host);
    let vm = host.create(&format!("-v share:/share {} --allow api.test:{raw}", Servers::HOSTS));
    let connected = vm.exec("").args(["bash", "-c", &format!("cat </dev/tcp/api.test/{raw}")]).start();
    connected.prints("hello");
    let sleeper = vm.detach("sleep 1000");
    let script = "echo ready; read _; until ! cat /share/file >/dev/null; do :; done; echo refused; read _";
    let mut client = vm.exec("-i").sh(script).stdin(std::process::Stdio::piped()).start();
    client.prints("ready");

    let supervisor = vm.supervisor();
    supervisor.limit_files(Some(fs::metadata(vm.log_path()).unwrap().len() + 10));
    vm.call("exec ID -- touch /share/unseen").fails("the audit log cannot be written");
    vm.call("cp share/file ID:copy").fails("the audit log cannot be written");
    client.send("\n");
    client.prints("refused");
    client.send("\n");
    client.exits(0).says("Input/output error").says("alert: new work is refused");
    connected.exits(1);
    vm.call(&format!("kill ID {sleeper}")).succeeds();
    vm.call("policy ID --none").succeeds();

    supervisor.limit_files(None);
    eventually("work is taken again", || vm.call("exec ID -- cat /share/file").finish().text() == "text");
    assert!(!host.path("share/unseen").exists());
    vm.record(json!({ "event": "exit", "stdout": "ready\nrefused\n" }));
    vm.record(json!({ "event": "alert", "alert": "audit" }));
    vm.record(json!({ "event": "connection", "received": 6 }));
    vm.record(json!({ "event": "signal", "pid": sleeper }));
    vm.call("audit --verify ID").succeeds();

    fs::rename(host.state("audit"), host.state("moved"))
        .and_then(|()| fs::write(host.state("audit"), ""))
        .unwrap();
    host.call("run -- true").fails("the audit log cannot be written");
}
