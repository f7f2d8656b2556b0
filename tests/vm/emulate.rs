//! `thawbox emulate`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Host, MIB, assert_same, noise};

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
