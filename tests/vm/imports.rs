//! Imported images. The tests of `rootfs` cover the sources and the trees that they give.
//!
//! A name that is not stored would be looked for in the default registry, so no test may run one.

mod registry;

use std::process::Command;

use serde_json::Value;

use crate::harness::{Host, SMALL};
use registry::Registry;

/// Runs a script in the host's folder.
#[track_caller]
fn prepare(host: &Host, script: &str) {
    let mut command = Command::new("sh");
    command.env_clear().env("PATH", "/usr/bin").current_dir(host.path(""));
    command.envs(["HOME", "XDG_RUNTIME_DIR"].map(|name| (name, host.path(""))));
    let output = command.args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Has `/bin/report` and nothing else in the folder `tree`, in `tree.tar` and in the OCI image `oci:v1`.
fn host_with_sources() -> Host {
    let host = Host::new();
    host.write("report.c", include_str!("imports/report.c"));
    prepare(
        &host,
        "umask 022; mkdir -p tree/bin; gcc -static -o tree/bin/report report.c
         tar -C tree --owner=0 --group=0 --mtime=@0 -cf tree.tar .
         umoci init --layout oci; umoci new --image oci:v1; umoci raw add-layer --image oci:v1 tree.tar",
    );
    host
}

#[track_caller]
fn images(host: &Host) -> Vec<Value> {
    let mut rows = host.call("image ls --json").rows();
    rows.retain(|row| row["name"] != "default");
    rows
}

#[test]
fn images_are_listed_replaced_only_by_force_and_removed() {
    let host = host_with_sources();
    host.call("image import first tree").succeeds();
    let [row] = &images(&host)[..] else { panic!("one image is listed") };
    assert!(row["name"] == "first" && row["source"].as_str().unwrap().ends_with("tree"), "{row}");
    assert!(
        row["size"].as_u64() > Some(0) && row["created"].is_string() && row["digest"].is_string(),
        "{row}"
    );
    assert!(host.call("image ls").succeeds().contains("first"));

    prepare(&host, "head -c 5000 tree.tar >cut.tar");
    host.call("image import first tree.tar").fails("first");
    host.call("image import default tree.tar").fails("default");
    host.call("image import --force first cut.tar").fails("the archive ends");
    host.call("image import second ./missing").fails("no such file");
    assert_eq!(images(&host), std::slice::from_ref(row));
    host.call("image import --force first tree.tar").succeeds();
    assert_ne!(images(&host)[0]["digest"], row["digest"]);

    host.call("image import example.test/second:v1 oci:v1").succeeds();
    host.call("image rm first example.test/second:v1").succeeds();
    assert!(images(&host).is_empty());
    host.call("image rm first").fails("first");
}

#[test]
fn a_reference_is_pulled_once_and_its_settings_are_honoured() {
    let host = host_with_sources();
    let registry = Registry::start(&host);
    let reference = format!("{}/team/app:v1", registry.address);
    prepare(
        &host,
        &format!(
            "umoci config --image oci:v1 --config.env GREETING=hello --config.env PATH=/bin \
                 --config.user 12:34 --config.workingdir /srv/app \
                 --config.entrypoint report --config.entrypoint entry --config.cmd cmd
             skopeo --insecure-policy copy --dest-tls-verify=false oci:oci:v1 docker://{reference}"
        ),
    );
    let options = format!("--cold {SMALL} --image {reference}");
    let first = host.call(&format!("run {options}")).exits(0);
    assert_eq!(first.says("layer 1 of 1").text(), "12:34 /srv/app hello entry cmd\n");
    assert_eq!(images(&host)[0]["name"], reference);

    drop(registry);
    let vm = host.create(&options);
    assert_eq!(vm.exec("").args(["--", "report", "own"]).succeeds(), "12:34 /srv/app hello own\n");
    assert_eq!(vm.exec("--args").args(["--", "--own"]).succeeds(), "12:34 /srv/app hello entry --own\n");
    assert_eq!(vm.exec("-u 0:0 -w /bin -e GREETING=bye").args(["--", "report"]).succeeds(), "0:0 /bin bye\n");
}

#[test]
fn a_bare_image_runs_as_root_and_its_snapshot_outlives_it() {
    let host = host_with_sources();
    host.call("image import bare tree.tar").succeeds();
    let vm = host.create(&format!("{SMALL} --image bare"));
    let answer = vm.exec("").args(["--", "/bin/report"]).succeeds();
    assert!(answer.starts_with("0:0 ") && answer.ends_with(" unset\n"), "{answer}");
    vm.exec("").sh("true").exits(127);
    vm.exec("--args").args(["--", "/bin/report"]).fails("no ENTRYPOINT");
    vm.save("saved");
    vm.call("rm ID").succeeds();
    host.call("image rm bare").succeeds();
    assert_eq!(host.call("run --from saved -- /bin/report").succeeds(), answer);
}
