//! `thawbox cp`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use crate::harness::{Call, Host, MIB, SMALL, assert_same, eventually, noise, store};

/// A line for everything in a tree, with all that a copy keeps.
fn describe(root: &Path, folder: &Path) -> Vec<String> {
    let describe_one = |path: &Path| {
        let name = path.strip_prefix(root).unwrap();
        let metadata = path.symlink_metadata().unwrap();
        let heading = format!("{name:?} {:o}", metadata.mode());
        if metadata.is_symlink() {
            vec![format!("{heading} {:?}", fs::read_link(path).unwrap())]
        } else if metadata.is_dir() {
            [vec![heading], describe(root, path)].concat()
        } else {
            vec![format!("{heading} {} {}", metadata.mtime(), blake3::hash(&fs::read(path).unwrap()))]
        }
    };
    store::entries(folder).iter().flat_map(|path| describe_one(path)).collect()
}

/// Runs a copy, and returns the most memory that its client was seen to have.
fn peak_memory(copy: Call) -> u64 {
    let mut client = copy.start();
    let mut peak = 0;
    eventually("the copy ends", || {
        peak = client.process().peak_memory().max(peak);
        client.has_exited()
    });
    client.exits(0);
    peak
}

#[test]
fn a_tree_goes_in_and_comes_out_the_same() {
    let host = Host::new();
    host.write("tree/deep/er/data", noise("tree", MIB + 7));
    host.write("tree/script", "#!/bin/sh\necho ran\n");
    host.write("tree/a name, é: \"odd\"\n", "");
    fs::create_dir(host.path("tree/empty")).unwrap();
    for (name, mode) in [("tree/script", 0o751), ("tree/deep", 0o700), ("tree/deep/er/data", 0o400)] {
        fs::set_permissions(host.path(name), Permissions::from_mode(mode)).unwrap();
    }
    symlink("script", host.path("tree/link")).unwrap();
    symlink("/no/target", host.path("tree/dangling")).unwrap();

    let vm = host.create("");
    vm.call("cp tree ID:/tmp").succeeds();
    assert_eq!(vm.sh("cd /tmp/tree; ./link; stat -c '%a %U' script deep"), "ran\n751 user\n700 user\n");
    vm.call("cp ID:/tmp/tree back").succeeds();
    let [sent, received] = ["tree", "back"].map(|name| describe(&host.path(name), &host.path(name)));
    assert_eq!(received, sent);
}

#[test]
fn the_destination_decides_where_a_copy_lands() {
    let host = Host::new();
    host.write("folder/file", "content");
    let vm = host.create("");
    vm.sh("mkdir -p to/existing");
    for operands in ["folder/. ID:to/existing", "folder ID:to/new/name", "folder/file ID:to/slash/"] {
        vm.call(&format!("cp {operands}")).succeeds();
    }
    assert_eq!(vm.sh("find to -type f | sort"), "to/existing/file\nto/new/name/file\nto/slash/file\n");

    vm.call("cp folder ID:to/slash/file").fails("file");
    vm.call("cp absent ID:to").fails("absent");
    vm.call("cp ID:absent here").fails("absent");
    assert!(!host.path("here").exists());
    host.call("cp folder elsewhere").exits(125);
}

#[test]
fn a_copy_has_the_rights_of_its_user() {
    let host = Host::new();
    host.write("file", "content");
    let vm = host.create("");
    vm.call("cp file ID:/etc/file").fails("denied");
    vm.call("cp ID:/etc/shadow shadow").fails("denied");
    vm.call("cp -u root file ID:/etc/file").succeeds();
    assert_eq!(vm.sh("stat -c %U /etc/file"), "root\n");
}

#[test]
fn a_file_larger_than_the_guests_memory_streams_both_ways() {
    let host = Host::new();
    let data = noise("large", 68 * MIB);
    host.write("large", &data);
    let vm = host.create(SMALL);
    let clients = ["cp large ID:large", "cp ID:large back"].map(|words| peak_memory(vm.call(words)));
    assert_same(&fs::read(host.path("back")).unwrap(), &data);
    let peaks = [clients[0], clients[1], vm.supervisor().peak_memory()];
    assert!(peaks.iter().all(|peak| *peak < 48 * MIB), "the clients and the supervisor took {peaks:?}");
}

#[test]
fn an_interrupted_upload_leaves_the_old_file() {
    let host = Host::new();
    File::create(host.path("huge")).unwrap().set_len(8192 * MIB).unwrap();
    let vm = host.create("");
    vm.sh("mkdir folder; echo old >folder/file");
    let used = || vm.sh("df -B1 --output=used . | tail -1").trim().parse::<u64>().unwrap();
    let noticeable = used() + 2 * MIB;

    let upload = vm.call("cp huge ID:folder/file").start();
    eventually("the upload is under way", || used() > noticeable);
    drop(upload);
    eventually("its space is given back", || used() < noticeable);
    assert_eq!(vm.sh("ls -A folder; cat folder/file"), "file\nold\n");
}

#[test]
fn copying_out_writes_nothing_outside_the_destination() {
    let host = Host::new();
    host.write("outside/file", "precious");
    let outside = host.path("outside");
    let vm = host.create("");
    vm.sh(&format!(
        "mkdir -p links/ files/ folders/folder
         ln -s '{0}' links/folder; ln -s '{0}/file' links/file
         echo planted | tee files/file folders/folder/file folders/folder/new
         cp /usr/bin/true links/setuid; chmod 6755 links/setuid",
        outside.display()
    ));
    vm.call("cp ID:links out").succeeds();
    assert_eq!(fs::read_link(host.path("out/folder")).unwrap(), outside);
    assert_eq!(host.path("out/setuid").metadata().unwrap().mode() & 0o7777, 0o755);

    // Refusing is as good as replacing the link.
    vm.call("cp ID:files/. out").finish();
    vm.call("cp ID:folders/. out").finish();
    assert_eq!(store::entries(&outside), [outside.join("file")]);
    assert_eq!(host.read("outside/file"), "precious");
}
