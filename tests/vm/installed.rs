//! A thawbox that is laid out as its packages are.

use std::fs;
use std::process::Command;

use crate::harness::{Host, SMALL};

#[test]
fn a_package_starts_a_sandbox_from_an_empty_cache_with_no_build() {
    let host = Host::isolated();
    for folder in ["opt/bin", "opt/share/thawbox"] {
        fs::create_dir_all(host.path(folder)).unwrap();
    }
    fs::rename(host.cache(), host.path("opt/share/thawbox/seed")).unwrap();
    // A copy that this process wrote could still be open in another test's child, and so refuse to run.
    let programs = [env!("CARGO_BIN_EXE_thawbox"), env!("CARGO_BIN_EXE_thawbox-vmm")];
    assert!(Command::new("cp").args(programs).arg(host.path("opt/bin")).status().unwrap().success());

    // `create` leaves the start to a second process, which has to find the package's files too.
    let mut create = Command::new(host.path("opt/bin/thawbox"));
    create.args(["create", "--cold", "--name", "packaged"]).args(SMALL.split(' '));
    create.env("PATH", host.path("opt/bin")).env("THAWBOX_HOME", host.state(""));
    let output = create.env("XDG_CACHE_HOME", host.path("cache")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    assert!(!["building", "compiling", "downloading"].iter().any(|step| said.contains(step)), "{said}");
    assert_eq!(host.sandbox("packaged").sh("python3 -c 'print(6*7)'"), "42\n");
}
