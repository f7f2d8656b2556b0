//! What has been acknowledged on an S3 mount is in the store, whatever goes wrong.

use std::collections::HashMap;
use std::fs;
use std::process::Stdio;
use std::sync::Arc;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Fault, Host, MIB, Minio, SMALL, Sandbox, assert_same, eventually, noise};

/// Leaves a file open on descriptor 3, with its name written to it. No process has closed it since.
fn leave_open(vm: &Sandbox, name: &str) -> u32 {
    vm.sh("rm -f ask answer; mkfifo ask answer");
    let script = format!(
        "open F, '>>/private/{name}'; syswrite F, '{name}'; open A, '>answer'; close A;
        open Q, '<ask'; syswrite F, scalar <Q>; print close(F) ? 'stored' : $!"
    );
    let pid = vm.exec("-d").args(["perl", "-e", &script]).succeeds().trim_end().parse().unwrap();
    vm.sh("cat answer");
    pid
}

/// Has [`leave_open`]'s command add `line` and close the file, and returns how that went.
fn close(vm: &Sandbox, pid: u32, line: &str) -> String {
    vm.sh(&format!("echo {line} >ask"));
    vm.attach(pid).succeeds()
}

#[test]
fn open_files_are_uploaded_before_a_save_a_pause_and_every_kind_of_end() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let options = format!("{SMALL} {}", minio.user("u"));
    let stored = |name| minio.text(&format!("users/u/{name}"));
    let vm = host.create(&options);
    let pid = leave_open(&vm, "saved");
    assert_eq!(minio.get("users/u/saved"), None);
    vm.save("saved");
    assert_eq!((stored("saved"), close(&vm, pid, "+")), ("saved".into(), "stored".into()));

    let pid = leave_open(&vm, "paused");
    vm.call("pause ID").succeeds();
    assert_eq!(stored("paused"), "paused");
    vm.call("resume ID").succeeds();
    assert_eq!((close(&vm, pid, "+"), stored("paused")), ("stored".into(), "paused+\n".into()));

    // Not even a log that cannot be written keeps a file from its upload, though it stops all else on the mount.
    leave_open(&vm, "removed");
    let mut late = vm.exec("-i").sh("echo ready; read _; mkdir /private/late").stdin(Stdio::piped()).start();
    late.prints("ready");
    fs::remove_file(vm.log_path()).unwrap();
    vm.exec("").sh("true").fails("its file has been removed");
    late.send("\n");
    late.exits(1).says("Input/output error");
    vm.call("rm ID").succeeds();
    assert_eq!(stored("removed"), "removed");

    let vm = host.create(&options);
    leave_open(&vm, "terminated");
    vm.supervisor().signal(Signal::TERM);
    eventually("the sandbox is gone", || vm.row().is_none());
    assert_eq!(stored("terminated"), "terminated");

    // The command ends once a child of it holds the file.
    let background = "pipe R, W; if (fork) { close W; <R>; exit }
        open F, \">/private/$ARGV[0]\"; syswrite F, 'kept'; close W; sleep";
    host.call(&format!("run {options}")).args(["perl", "-e", background, "ran"]).succeeds();
    assert_eq!(stored("ran"), "kept");
    let vm = host.create(&format!("{options} --lease 15s --lease-extend 1s"));
    vm.exec("").args(["perl", "-e", background, "expired"]).succeeds();
    eventually("the lease runs out", || vm.row().is_none());
    assert_eq!(stored("expired"), "kept");
}

#[test]
fn the_loser_of_two_writers_is_told_and_its_bytes_are_kept() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/u/old", "base ");
    let options = format!("{SMALL} {}", minio.user("u"));
    let winner = host.create(&options);
    let loser = host.create(&options);
    for (name, base) in [("old", "base "), ("new", "")] {
        let first = leave_open(&winner, name);
        let second = leave_open(&loser, name);
        assert_eq!(
            [close(&winner, first, "won"), close(&loser, second, "lost")],
            ["stored", "Stale file handle"]
        );
        let [key, copy] = &minio.keys(&format!("users/u/{name}"))[..] else { panic!("one conflict copy") };
        assert!(copy.starts_with(&format!("{key}.conflict-{loser}-")), "{copy}");
        assert_eq!(
            [minio.text(key), minio.text(copy)],
            ["won", "lost"].map(|end| format!("{base}{name}{end}\n"))
        );
        loser.attach(second).exits(0).says(&format!("another writer stored \"/private/{name}\" first"));
        eventually("the loser sees what won", || {
            loser.sh(&format!("cat /private/{name}")) == minio.text(key)
        });
    }
}

#[test]
fn throttling_errors_and_dropped_connections_are_ridden_out() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let content = noise("large", 9 * MIB);
    minio.put("public/large", &content);
    let mut attempts = HashMap::<String, usize>::new();
    minio.proxy.inject(move |line| {
        // An upload whose beginning is not heard of cannot be aborted.
        let late = if line.ends_with("?uploads=") { Fault::Drop } else { Fault::LoseAnswer };
        let late = if line.starts_with("GET") { Fault::Truncate } else { late };
        let early = [Fault::Refuse(503, "SlowDown"), Fault::Refuse(500, "InternalError"), Fault::Drop];
        let kinds = attempts.len();
        let attempt = attempts.entry(line.into()).or_default();
        *attempt += 1;
        [Fault::None, early[kinds % 3], late].get(*attempt).copied().unwrap_or(Fault::None)
    });
    let script = "set -e; cd /private; cp --no-preserve=mode /public/large draft; mv draft large; echo small | tee small; rm small";
    host.call(&format!("run {SMALL} {}", minio.user("u"))).sh(script).succeeds();
    assert_same(&minio.get("users/u/large").unwrap(), &content);
    assert_eq!((minio.keys("users/"), minio.uploads()), (vec!["users/u/large".into()], vec![]));
}

#[test]
fn a_store_that_keeps_failing_gives_eio_and_is_left_with_no_upload() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/u/file", "old\n");
    let vm = host.create(&format!("{SMALL} {}", minio.user("u")));
    minio.proxy.inject(|line| if line.contains("partNumber=2") { Fault::Drop } else { Fault::None });
    vm.exec("").sh("truncate -s 9M big; cp big /private/file").exits(1).says("Input/output error");
    assert_eq!((minio.text("users/u/file"), minio.uploads()), ("old\n".into(), vec![]));
    vm.sh("cmp big /private/file && rm /private/file");

    leave_open(&vm, "stranded");
    minio.proxy.inject(|_| Fault::Refuse(403, "AccessDenied"));
    vm.call("snapshot save ID early").fails("/private/stranded");
    minio.proxy.heal();
    vm.save("late");
    assert_eq!(minio.text("users/u/stranded"), "stranded");
}

#[test]
fn a_quota_counts_what_was_there_and_what_is_removed() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/u/old", noise("old", 600 << 10));
    host.write("box.yaml", "alerts: { disk: 50%, interval: 500ms }");
    let vm = host.create(&format!("{SMALL} {} --s3-quota 1MiB --config box.yaml", minio.user("u")));
    let store = "truncate -s 600K new; cp new /private/new";
    vm.exec("").sh(store).exits(1).says("quota exceeded");
    assert_eq!(minio.keys("users/"), ["users/u/old"]);
    let message = "over 50% of the quota of /private, 1MiB, is in use";
    eventually("the alert is raised", || vm.audit().iter().any(|record| record["message"] == message));
    let quota = json!({ "target": "/private", "used": 601 << 10, "limit": MIB });
    assert_eq!(vm.call("stats --json ID").rows()[0]["quotas"], json!([quota]));
    vm.sh(&format!("rm /private/old; {store} && {store}"));
    assert_eq!(minio.keys("users/"), ["users/u/new"]);
    // A file whose upload has failed can be written again.
    vm.sh("exec 3</private/new; truncate -s 2M big; echo small >small; ! cp big /private/new && cp small /private/new");
    assert_eq!(minio.text("users/u/new"), "small\n");
}

#[test]
fn what_another_writer_has_stored_survives_an_append_and_a_move() {
    let host = Host::new();
    let minio = Arc::new(Minio::start(&host));
    for key in &["users/u/log", "users/u/old/raced", "users/u/old/still"] {
        minio.put(key, "old\n");
    }
    host.write("slow.yaml", "s3: { refresh: 1h }");
    let vm = host.create(&format!("{SMALL} --config slow.yaml {}", minio.user("u")));
    vm.sh("mkfifo ask answer");
    // A reader keeps the length that the kernel knew, and never gets the rest of a newer version.
    let script = "exec 3</private/log; head -c 2 <&3; echo >answer; cat ask
        echo mine >>/private/log; ! cat <&3";
    let pid = vm.detach(script);
    vm.sh("cat answer");
    minio.put("users/u/log", "another writer's\n");
    vm.sh("echo >ask");
    let read = vm.attach(pid).exits(0);
    assert!(read.says("Stale file handle").text().starts_with("ol\n") && !read.text().contains("other"));
    assert_eq!(minio.text("users/u/log"), "another writer's\nmine\n");

    let rival = Arc::downgrade(&minio);
    minio.proxy.inject(move |line| {
        if line.starts_with("HEAD") && line.ends_with("old/raced") {
            rival.upgrade().unwrap().put("users/u/old/raced", "newer\n");
        }
        Fault::None
    });
    vm.sh("mv /private/old /private/new");
    assert_eq!(minio.keys("users/u/old/"), ["users/u/old/raced"]);
    assert_eq!(minio.text("users/u/old/raced") + &minio.text("users/u/new/raced"), "newer\nold\n");
}
