//! Writes to an S3 mount that cannot be uploaded are kept, named and tried again.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rustix::process::Signal;
use thawbox_sandbox::{Config, Size};

use crate::harness::{Fault, Host, Minio, SMALL, eventually};

#[test]
fn a_redirection_keeps_the_old_object_until_the_new_is_stored_and_no_end_drops_that() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let stored = |name| minio.text(&format!("users/u/{name}"));
    for name in ["deep/report", "colon", "truncated", "pending"] {
        minio.put(&format!("users/u/{name}"), "old\n");
    }
    let vm = host.create(&format!("{SMALL} {}", minio.user("u")));
    let quiet = vm.exec("").sh("truncate -s 0 /private/truncated; : >/private/colon").exits(0);
    assert_eq!([stored("colon"), stored("truncated")], ["", ""]);
    assert!(!String::from_utf8_lossy(&quiet.stderr).contains("S3"));

    // This command never writes its replacement.
    vm.sh("mkfifo ready");
    vm.detach("exec >/private/pending; echo >ready; exec sleep 1000");
    vm.sh("cat ready");
    vm.fork("--share-writes").sh("kill $(pidof sleep); while pidof sleep; do :; done");

    minio.proxy.refuse_uploads();
    let named = r#""/private/deep/report" (Permission denied)"#;
    vm.exec("").sh("echo new >/private/deep/report").exits(0).says("have not reached S3").says(named);
    vm.exec("-u root").sh("echo 2 >/proc/sys/vm/drop_caches").succeeds();
    vm.call("fork ID").fails(named);
    for _state in ["running", "paused"] {
        vm.call("rm ID").fails(named).says("--discard");
        assert_eq!(vm.row().unwrap()["state"], "paused");
    }

    minio.proxy.inject(|_| Fault::Refuse(403, "AccessDenied"));
    vm.call("resume ID").succeeds();
    vm.call("cp ID:/private/deep/report rescued").succeeds();
    assert_eq!([host.read("rescued"), stored("deep/report")], ["new\n", "old\n"]);
    minio.proxy.heal();
    eventually("the upload is tried again", || stored("deep/report") == "new\n");

    // The object is stored and its attributes are not, so the next attempt finds its own version there.
    minio.proxy.inject(|line| {
        let is_refused = line.starts_with("PUT") && line.ends_with("-attributes");
        if is_refused { Fault::Refuse(403, "AccessDenied") } else { Fault::None }
    });
    vm.exec("").sh("cp /bin/true /private/tool").exits(1);
    minio.proxy.heal();
    vm.sh("sync /private/tool");
    assert_eq!(minio.keys("users/u/tool"), ["users/u/tool"]);

    minio.proxy.refuse_uploads();
    vm.sh("echo newer >>/private/deep/report; echo mine >/private/colon");
    minio.put("users/u/colon", "theirs\n");
    vm.supervisor().signal(Signal::TERM);
    eventually("the sandbox is paused", || vm.row().unwrap()["state"] == "paused");
    minio.proxy.heal();
    vm.call("rm ID").succeeds();
    let alerts = vm.audit().into_iter().filter(|record| record["alert"] == "unsent");
    assert_eq!(
        alerts.filter(|record| record["message"].as_str().unwrap().contains("colon.conflict-")).count(),
        1
    );
    assert_eq!([stored("deep/report"), stored("pending")], ["new\nnewer\n", "old\n"]);
    assert_eq!(vm.row(), None);
}

#[test]
fn a_run_whose_output_exceeds_the_quota_fails_and_is_kept_until_it_is_discarded() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/u/report", "old\n");
    let run = host.call(&format!("run {SMALL} {} --s3-quota 1m --name kept", minio.user("u")));
    run.sh("head -c 2M /dev/zero >/private/report; true").fails(r#""/private/report" (Disk quota exceeded)"#);
    assert_eq!(host.sandboxes()[0]["state"], "paused");
    host.call("rm --discard kept").succeeds();
    host.assert_no_sandboxes();
    assert_eq!(minio.text("users/u/report"), "old\n");
}

/// The library takes its credentials from the environment, so the test runs itself again in one that has them.
#[test]
fn dropping_a_sandbox_of_the_library_uploads_its_open_files() {
    const FOLDER: &str = "THAWBOX_TEST_LIBRARY_FOLDER";
    if let Some(folder) = env::var_os(FOLDER) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        return runtime.block_on(leave_a_file_open(Path::new(&folder))).unwrap();
    }
    let host = Host::new();
    let minio = Minio::start(&host);
    host.write("endpoint", format!("http://{}", minio.proxy.address));
    let keys = crate::harness::s3::Keys::root();
    let mut program = Command::new(env::current_exe().unwrap());
    program.args(["--exact", "s3_unsent::dropping_a_sandbox_of_the_library_uploads_its_open_files"]);
    program.env(FOLDER, host.path("")).env("THAWBOX_HOME", host.state(""));
    program.env("XDG_CACHE_HOME", host.cache_home()).env("AWS_EC2_METADATA_DISABLED", "true");
    let output =
        program.env("AWS_ACCESS_KEY_ID", keys.id).env("AWS_SECRET_ACCESS_KEY", keys.secret).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(minio.text("users/u/open"), "kept");
    host.assert_no_sandboxes();
}

async fn leave_a_file_open(folder: &Path) -> Result<(), thawbox_sandbox::Error> {
    let host =
        thawbox_sandbox::Host::with_programs_in(Path::new(env!("CARGO_BIN_EXE_thawbox")).parent().unwrap())?;
    let mut config = Config::default();
    (config.memory, config.disk) = (Some(Size(64 << 20)), Some(Size(128 << 20)));
    config.s3.endpoint = Some(fs::read_to_string(folder.join("endpoint")).unwrap());
    (config.s3.bucket, config.s3.user, config.s3.sts) =
        (Some("agents".into()), Some("u".into()), Some(false));
    let script = "open F, '>/private/open'; syswrite F, 'kept'; syswrite STDOUT, '.'; sleep";
    let (_sandbox, mut process) =
        host.run(&config, &thawbox_sandbox::Command::new(["perl", "-e", script])).await?;
    process.next().await.map(drop)
}
