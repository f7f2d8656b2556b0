//! What the audit log records, and that it can be relied on.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Host, Sandbox, eventually};

fn events(vm: &Sandbox) -> Vec<String> {
    vm.audit().iter().map(|record| record["event"].as_str().unwrap().to_owned()).collect()
}

/// Expects a record with all these members, and returns it.
#[track_caller]
fn find(vm: &Sandbox, wanted: Value) -> Value {
    let records = vm.audit();
    let matches =
        |record: &&Value| wanted.as_object().unwrap().iter().all(|(key, value)| record[key] == *value);
    records.iter().find(matches).unwrap_or_else(|| panic!("no {wanted} in {records:#?}")).clone()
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
    vm.call("pause ID").succeeds();
    vm.call("audit --verify ID").succeeds();
    vm.call("resume ID").succeeds();
    vm.call("audit --verify ID").succeeds();
    vm.call("rm ID").succeeds();

    let command =
        json!({ "event": "command", "source": "supervisor", "argv": ["sh", "-c", script], "dir": "/share" });
    let command = find(&vm, command);
    assert!(command["user"] == "root" && command["env"] == json!(["COLOUR"]), "{command}");
    let exit =
        find(&vm, json!({ "event": "exit", "source": "guest", "command": command["seq"], "exit_code": 3 }));
    assert!(exit["stdout"] == "text" && exit["stderr"] == "oops\n" && exit["duration_ms"].is_u64(), "{exit}");
    for (op, name) in
        [("read", "old"), ("write", "old"), ("rename", "old"), ("create", "other"), ("delete", "new")]
    {
        let file = find(
            &vm,
            json!({ "event": "file", "source": "monitor", "op": op, "path": format!("/share/{name}") }),
        );
        assert!(
            file["seq"].as_u64() < exit["seq"].as_u64() && (op != "rename" || file["to"] == "/share/new"),
            "{file}"
        );
    }
    for (path, fails) in [("copy", false), ("/etc/shadow", true)] {
        let transfer = find(&vm, json!({ "event": "transfer", "direction": "in", "path": path }));
        assert_eq!(find(&vm, json!({ "transfer": transfer["seq"] }))["error"].is_string(), fails);
    }
    find(&vm, json!({ "event": "policy", "allow": [{ "host": "api.test:443", "inspect": false }] }));
    find(&vm, json!({ "pid": waiter.trim().parse::<u32>().unwrap(), "error": "the sandbox ended first" }));
    let mut life = events(&vm);
    life.retain(|event| ["create", "start", "pause", "end"].contains(&event.as_str()));
    assert_eq!(life, ["create", "start", "pause", "start", "end"]);

    assert_eq!(follower.exits(0).text(), host.call("audit witness").succeeds());
    assert_eq!(host.call("audit --json").rows()[0]["id"], vm.id);
    host.call("audit stranger").fails("no audit log");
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
    let exit = find(&vm, json!({ "pid": pid, "exit_code": 7, "stdout_bytes": 3_000_006 }));
    assert_eq!(exit["stdout"], format!("first\n{}", "\0".repeat(4090)));
    find(&vm, json!({ "exit_code": 137, "reason": "signal", "stdout": "left\nbehind\n" }));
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
    let path = host.state(&format!("audit/{vm}.jsonl"));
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
    find(&vm, json!({ "event": "end", "reason": "its supervisor died" }));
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
        find(&vm, json!({ "event": "exit" }))["stdout"]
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
    let vm = host.create("-v share:/share");
    let script = "echo ready; read _; until ! cat /share/file >/dev/null; do :; done; echo refused; read _";
    let mut client = vm.exec("-i").sh(script).stdin(std::process::Stdio::piped()).start();
    client.prints("ready");

    let supervisor = vm.supervisor();
    supervisor.limit_files(Some(fs::metadata(host.state(&format!("audit/{vm}.jsonl"))).unwrap().len() + 10));
    vm.call("exec ID -- touch /share/unseen").fails("the audit log cannot be written");
    vm.call("cp share/file ID:copy").fails("the audit log cannot be written");
    client.send("\n");
    client.prints("refused");
    client.send("\n");
    client.exits(0).says("Input/output error");

    supervisor.limit_files(None);
    eventually("work is taken again", || vm.call("exec ID -- cat /share/file").finish().text() == "text");
    assert!(!host.path("share/unseen").exists());
    find(&vm, json!({ "event": "exit", "stdout": "ready\nrefused\n" }));
    vm.call("audit --verify ID").succeeds();

    fs::rename(host.state("audit"), host.state("moved"))
        .and_then(|()| fs::write(host.state("audit"), ""))
        .unwrap();
    host.call("run -- true").fails("the audit log cannot be written");
}
