//! Base snapshots are built once, and nothing is lost with them.

use std::fs;

use crate::harness::store::{self, Damage};
use crate::harness::{Host, SMALL};

/// One story, because each of its parts would otherwise have to build a base snapshot of its own.
#[test]
fn a_base_snapshot_is_built_once_rebuilt_if_damaged_and_not_needed_by_snapshots() {
    let host = Host::isolated();
    race_to_build(&host);
    damage_and_rebuild(&host);
    save_and_clear(&host);
}

fn race_to_build(host: &Host) {
    let runs = [(); 3].map(|()| host.call(&format!("run {SMALL} -- echo ok")).start());
    let outcomes = runs.map(|run| run.exits(0));
    assert!(outcomes.iter().all(|outcome| outcome.text() == "ok\n"));
    let builders =
        outcomes.iter().filter(|outcome| String::from_utf8_lossy(&outcome.stderr).contains("booting once"));
    assert_eq!(builders.count(), 1);
    assert_eq!(store::products(&host.cache().join("base-snapshot")).len(), 1);
}

fn damage_and_rebuild(host: &Host) {
    for layer in store::layers(&host.cache().join("blobs")) {
        store::damage(&layer, Damage::Overwrite, |bytes| store::flip_a_bit(bytes));
    }
    for start in ["cold", "warm"] {
        assert_eq!(host.call(&format!("run {SMALL} --report r -- echo ok")).succeeds(), "ok\n");
        assert_eq!(host.json("r")["start"], start);
    }
}

fn save_and_clear(host: &Host) {
    let vm = host.create(SMALL);
    vm.sh("echo kept >note");
    vm.save("saved");
    vm.call("pause ID").succeeds();

    // The next start has a volume, and so mounts of its own, when it finds no folder in shared memory.
    host.write("share/file", "");
    // Only the emulated host's kernel stays, because it would have to be downloaded again.
    host.call("emulate --stop").succeeds();
    for kind in ["base-snapshot", "image", "kernel"] {
        fs::remove_dir_all(host.cache().join(kind)).unwrap();
    }
    let links = store::entries(&host.cache()).into_iter().flat_map(|kind| store::products(&kind));
    let kept: Vec<_> = links.map(|link| link.canonicalize().unwrap()).collect();
    for blob in store::entries(&host.cache().join("blobs").canonicalize().unwrap()) {
        if !kept.contains(&blob) {
            fs::remove_file(blob).unwrap();
        }
    }

    assert_eq!(host.call("run -v share:/share --from saved -- cat note").succeeds(), "kept\n");
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "kept\n");
}
