//! What a volume keeps from a guest, and which volumes are refused.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::{Host, MIB};

/// Defines `refuse`, which ends the script if its command succeeds.
const REFUSE: &str = r#"set -e; refuse() { if sh -c "$1"; then echo "allowed: $1"; exit 1; fi; }"#;

#[test]
fn root_gains_nothing_by_remounting_a_read_only_volume() {
    let host = Host::new();
    host.write("work/note", "kept\n");
    let script = format!(
        "{REFUSE}; cd /work; refuse 'echo changed >note'
        sudo mount -o remount,bind,rw /work; grep -q ' /work virtiofs rw' /proc/mounts
        for change in 'tee note' 'touch new' 'rm note' 'mv note moved' 'chmod 777 note'; do
            refuse \"sudo $change\"
        done; cat note"
    );
    assert_eq!(host.call("run -v work:/work:ro").sh(&script).exits(0).says("Read-only").text(), "kept\n");
    assert_eq!(host.read("work/note"), "kept\n");
    assert_eq!(fs::read_dir(host.path("work")).unwrap().count(), 1);
}

#[test]
fn a_configuration_sets_a_quota_and_hides_and_protects_paths() {
    let host = Host::new();
    host.write("project/work/.env", "secret\n");
    host.write("project/work/.git/hooks/pre-push", "hook\n");
    let volume = "{source: work, target: /work, quota: 1MiB, hide: [.env], read_only_paths: [.git/hooks]}";
    host.write("project/box.yaml", format!("volumes:\n- {volume}\n"));
    let script = format!(
        "{REFUSE}; cd /work; ls -A; cat .git/hooks/pre-push
        for change in 'cat .env' 'tee .env' 'tee .git/hooks/pre-push' 'touch .git/hooks/new' 'mv .git old' \\
            'ln .git/hooks/pre-push twin' 'truncate -s 1G big' 'dd if=/dev/zero of=big bs=256k count=8'; do
            refuse \"sudo $change\"
        done; mv big .git/big"
    );
    let outcome = host.call("run --config project/box.yaml").sh(&script).exits(0);
    assert_eq!(outcome.says("quota exceeded").text(), ".git\nhook\n");
    assert_eq!(
        host.read("project/work/.env") + &host.read("project/work/.git/hooks/pre-push"),
        "secret\nhook\n"
    );
    assert!((MIB / 2..MIB).contains(&host.path("project/work/.git/big").metadata().unwrap().len()));
}

#[test]
fn a_sensitive_missing_or_malformed_volume_is_refused() {
    let host = Host::new();
    host.write("home/note", "thawbox's own\n");
    host.write("person/.ssh/key", "");
    symlink("home", host.path("innocent")).unwrap();
    for source in ["/", "/etc", "/var", "/home", ".", "home", "home/note", "innocent"] {
        host.call(&format!("create -v {source}:/mnt:ro")).fails("--allow-sensitive");
    }
    for source in ["person", "person/.ssh", "person/.ssh/key"] {
        let call = host.call(&format!("create -v {source}:/mnt:ro"));
        call.env("HOME", host.path("person")).fails("--allow-sensitive");
    }
    host.write("work/note", "");
    for (options, culprit) in [
        ("-v absent:/mnt", "absent"),
        ("-v work:relative", "relative"),
        ("-v work:/mnt:rx", "rx"),
        ("-v work:/", "target"),
        ("-v work:/mnt -v work/note:/mnt/", "two volumes"),
    ] {
        host.call(&format!("create {options}")).exits(125).says(culprit);
    }
    assert!(!host.path("absent").exists());
    host.assert_no_sandboxes();
    assert_eq!(
        host.call("run --allow-sensitive -v home:/mnt:ro -- cat /mnt/note").succeeds(),
        "thawbox's own\n"
    );
}
