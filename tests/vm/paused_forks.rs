//! `fork` of a paused sandbox.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Host, Minio, SMALL, eventually, store};

#[test]
fn a_paused_sandbox_is_forked_as_a_running_one_is_and_stays_as_it_was() {
    let host = Host::new();
    host.write("shared/note", "kept");
    let run = host
        .call(&format!("run -d {SMALL} --name sleeper --lease none -v shared:/shared --allow a.test:443"));
    let original = host.sandbox(run.sh("mkfifo gate; cat gate").succeeds().trim_end());
    let main = original.latest_pid();
    original.start_counter();
    assert_eq!(original.count(), 1);
    original.call("pause ID").succeeds();
    let stored = || [original.log_path(), host.state(&format!("sandboxes/{original}/paused"))].map(fs::read);
    let before = stored().map(Result::unwrap);

    let ids = host.call("fork sleeper -n 2").succeeds();
    let forks = Vec::from_iter(ids.lines().map(|id| host.sandbox(id)));
    assert_ne!(forks[0].check_identity(), forks[1].check_identity());
    assert_eq!([forks[0].count(), forks[1].count()], [2, 2]);
    let fork = &forks[0];
    fork.record(json!({ "event": "start", "saved_by": original.id }));
    assert_eq!(fork.sh("cat /shared/note; touch /shared/new 2>/dev/null || echo !"), "kept!\n");
    assert!(fork.call("policy ID").succeeds().contains("a.test:443"));
    // The original is removed when this command ends, and a fork is not.
    fork.sh("echo >gate");
    fork.await_end(main);

    assert_eq!(original.row().unwrap()["state"], "paused");
    assert!(stored().map(Result::unwrap) == before);
    original.call("resume ID").succeeds();
    assert_eq!([original.count(), fork.count()], [2, 3]);

    original.supervisor().signal(Signal::KILL);
    eventually("it is back at its pause", || original.row().unwrap()["state"] == "paused");
    original.call("fork ID").fails("has gone back to its pause of");
}

#[test]
fn a_fork_of_a_pause_is_whole_whatever_races_with_it() {
    let host = Host::new();
    let original = host.create(SMALL);
    original.sh("echo kept >/dev/shm/note");
    for rival in ["resume ID", "rm ID"] {
        original.call("pause ID").succeeds();
        let forking = original.call("fork ID").start();
        if rival == "rm ID" {
            // The fork has read the pause by then. A removal that came before would leave nothing to fork.
            eventually("the fork has a folder", || {
                fs::read_dir(host.state("sandboxes")).unwrap().count() > 1
            });
        }
        original.call(rival).succeeds();
        let fork = host.sandbox(forking.exits(0).text().trim_end());
        let grandchild = fork.fork("");
        fork.call("rm ID").succeeds();
        assert_eq!(grandchild.sh("cat /dev/shm/note"), "kept\n");
        grandchild.call("rm ID").succeeds();
    }
    assert_eq!(store::layers(&host.state("blobs")), [] as [PathBuf; 0]);
}

#[test]
fn a_pause_with_unsent_writes_is_not_forked_and_one_without_is() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let original = host.create(&format!("{SMALL} {}", minio.user("u")));
    minio.proxy.refuse_uploads();
    original.exec("").sh("echo new >/private/report; true").exits(0);
    original.call("pause ID").exits(0);
    original.call("fork ID").fails("files did not reach S3");
    original.call("cp ID:/private/report report").fails("until `thawbox resume");
    assert_eq!(host.sandboxes().len(), 1);

    minio.proxy.heal();
    original.call("resume ID").succeeds();
    original.call("pause ID").succeeds();
    let fork = original.fork("");
    assert_eq!(fork.sh("cat /private/report; touch /private/more 2>/dev/null || echo !"), "new\n!\n");
}
