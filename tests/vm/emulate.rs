//! `thawbox emulate`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Host, MIB, assert_same, eventually, noise};

#[test]
fn a_command_has_kvm_and_the_callers_paths_streams_and_status() {
    let host = Host::new();
    let data = noise("emulate", MIB);
    host.write("input", &data);
    let script = "test -c /dev/kvm && tee copy && echo aside >&2; exit 6";
    let outcome = host.call("emulate").sh(script).stdin(File::open(host.path("input")).unwrap()).exits(6);
    outcome.says("aside\n");
    assert_same(&outcome.stdout, &data);
    assert_same(&fs::read(host.path("copy")).unwrap(), &data);

    host.call("emulate -- no-such-program").exits(127);
    host.call("emulate --status").succeeds();
}

#[test]
fn the_host_of_sandboxes_has_their_volumes_while_they_run_and_nothing_else_of_the_users() {
    let host = Host::new();
    for name in ["work/file", "repo/file", "settings/shared", "settings/key", "credentials"] {
        host.write(name, "");
    }
    let vm =
        host.create("--accel emulated -v work:/work -v repo:/repo:cow -v settings/shared:/opt/shared:ro");
    let folder = host.path("").canonicalize().unwrap();
    let confined = |script: &str| {
        let script = format!("cd {folder:?} || exit 0; {script}");
        host.call("emulate --confined").env("TOKEN", "secret").sh(&script).succeeds()
    };
    // The sandbox's audit log and control socket are in `home`.
    let files = "./repo/file\n./settings/shared\n./work/file\n";
    assert_eq!(confined("find ! -type d | sort; printenv TOKEN; true"), files);
    assert_eq!(confined("find -type f -exec touch {} ';' -print"), "./work/file\n");
    host.call("emulate").sh("cat settings/key").succeeds();

    vm.supervisor().signal(Signal::KILL);
    eventually("its volumes are withdrawn", || confined("ls").is_empty());
}

#[test]
fn a_changed_program_is_never_served_stale() {
    let host = Host::new();
    for (original, code) in [("/bin/true", 0), ("/bin/false", 1), ("/bin/true", 0)] {
        host.write("program", fs::read(original).unwrap());
        fs::set_permissions(host.path("program"), Permissions::from_mode(0o700)).unwrap();
        host.call("emulate -- ./program").exits(code);
    }
}

#[test]
fn many_processes_use_it_at_once() {
    let host = Host::new();
    let calls: Vec<_> =
        (0..8).map(|number| host.call(&format!("emulate -- echo {number}")).start()).collect();
    for (number, call) in calls.into_iter().enumerate() {
        assert_eq!(call.exits(0).text(), format!("{number}\n"));
    }
}
