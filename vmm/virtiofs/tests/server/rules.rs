//! Read-only shares, and hidden and read-only paths.

use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::fuse::*;
use thawbox_test_support::{Scratch, paths};

use crate::Guest;

#[test]
fn a_read_only_share_refuses_every_change() {
    let scratch = Scratch::with(&["share/spare", "share/file", "share/empty/"]);
    let (mut guest, root) = Guest::mount(VolumeSpec { writable: false, ..scratch.volume("share") });
    let before = scratch.fingerprint("");
    for name in ["file", "empty"] {
        let node = guest.lookup((root, name)).unwrap();
        assert_eq!(guest.alter(node), [Some(Errno::ROFS); 6]);
        assert_eq!(guest.take((root, name), (root, "spare")), [Some(Errno::ROFS); 4]);
    }
    assert_eq!(guest.alter(root), [Some(Errno::ROFS); 6]);
    assert_eq!(guest.put((root, "new"), (root, "spare")), [Some(Errno::ROFS); 8]);

    let file = guest.open_path("share/file", READ_ONLY | (libc::O_TRUNC | libc::O_APPEND) as u32);
    let hole = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    let changes = [guest.write(file, 0, "x"), guest.append(file, "x"), guest.ftruncate(file, 0)];
    assert_eq!(changes, [Err(Errno::ROFS); 3]);
    assert_eq!([0, hole].map(|mode| guest.fallocate(file, 99, mode)), [Err(Errno::ROFS); 2]);
    for opcode in [SETXATTR, REMOVEXATTR, COPY_FILE_RANGE, TMPFILE] {
        assert_eq!(guest.ask(opcode, file.node, &[file.handle; 7], &["user.name"]), Err(Errno::NOSYS));
    }
    assert_eq!(guest.read(file).unwrap(), "share/file");
    assert_eq!(scratch.fingerprint(""), before);
}

#[test]
fn a_hidden_path_is_not_found_listed_or_replaced() {
    let scratch = Scratch::with(&["share/spare", "share/.env", "share/.env.sample", "share/keys/id"]);
    let hidden = paths(&[".env", "keys", "absent"]);
    let (mut guest, root) = Guest::mount(VolumeSpec { hidden, ..scratch.volume("share") });
    let before = scratch.fingerprint("");
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(guest.list(opcode, root).unwrap(), [".env.sample", "spare"]);
    }
    for name in [".env", ".ENV", "keys", "Keys", "absent"] {
        assert_eq!(guest.lookup((root, name)), Err(Errno::NOENT), "{name}");
        assert_eq!(guest.put((root, name), (root, "spare")), [Some(Errno::ACCESS); 8], "{name}");
        assert_eq!(guest.take((root, name), (root, "spare")), [Some(Errno::NOENT); 4], "{name}");
    }
    assert_eq!(scratch.fingerprint(""), before);

    let folder = guest.mkdir((root, "keys-of-mine")).unwrap();
    guest.create((folder, ".env"), 0o644).unwrap();
}

#[test]
fn a_read_only_path_can_be_read_and_nothing_else() {
    let scratch = Scratch::with(&["share/spare", "share/.git/hooks/pre-push"]);
    let (mut guest, root) =
        Guest::mount(VolumeSpec { read_only: paths(&[".git/hooks"]), ..scratch.volume("share") });
    let [git, hooks] = ["share/.git", "share/.git/hooks"].map(|path| guest.find(path));
    let before = scratch.fingerprint("");
    let hook = guest.open_path("share/.git/hooks/pre-push", READ_ONLY);
    assert_eq!(guest.read(hook).unwrap(), "share/.git/hooks/pre-push");
    assert_eq!([hook.node, hooks].map(|node| guest.alter(node)), [[Some(Errno::ROFS); 6]; 2]);
    assert_eq!(guest.link((root, "back-door"), hook.node), Err(Errno::ROFS));
    for at in [(hooks, "pre-push"), (hooks, "new"), (git, "hooks"), (git, "HOOKS")] {
        assert_eq!(guest.put(at, (root, "spare")), [Some(Errno::ROFS); 8], "{at:?}");
    }
    for at in [(hooks, "pre-push"), (git, "hooks")] {
        assert_eq!(guest.take(at, (root, "spare")), [Some(Errno::ROFS); 4], "{at:?}");
    }
    assert_eq!(scratch.fingerprint(""), before);
    guest.create((git, "hooks.lock"), 0o644).unwrap();
}

#[test]
fn the_folders_above_a_protected_path_stay_where_they_are() {
    let scratch =
        Scratch::with(&["share/spare", "share/a/b/hidden", "share/c/d/kept", "share/staged/hooks/evil"]);
    let hidden = paths(&["a/b/hidden"]);
    let read_only = paths(&["c/d/kept", ".git/hooks"]);
    let (mut guest, root) = Guest::mount(VolumeSpec { hidden, read_only, ..scratch.volume("share") });
    let before = scratch.fingerprint("");
    let [a, c] = ["share/a", "share/c"].map(|path| guest.find(path));
    for at in [(root, "a"), (a, "b"), (root, "c"), (c, "d")] {
        assert_eq!(guest.take(at, (root, "new")), [Some(Errno::ACCESS); 4], "{at:?}");
        assert_eq!(guest.rename2((root, "staged"), at, EXCHANGE), Err(Errno::ACCESS), "{at:?}");
    }
    for name in [".git", ".GIT"] {
        assert_eq!(guest.rename((root, "staged"), (root, name)), Err(Errno::ACCESS));
        assert_eq!(guest.symlink((root, name), "staged"), Err(Errno::ACCESS));
    }
    assert_eq!(scratch.fingerprint(""), before);

    let git = guest.mkdir((root, ".git")).unwrap();
    assert_eq!(guest.mkdir((git, "hooks")), Err(Errno::ROFS));
}

#[test]
fn a_known_file_that_the_host_moves_to_a_protected_path_is_protected() {
    let scratch = Scratch::with(&["share/one", "share/two"]);
    let hidden = paths(&["hidden"]);
    let read_only = paths(&["kept"]);
    let (mut guest, _) = Guest::mount(VolumeSpec { hidden, read_only, ..scratch.volume("share") });
    let [one, two] = ["share/one", "share/two"].map(|path| guest.find(path));
    scratch.rename("share/one", "share/hidden");
    scratch.rename("share/two", "share/kept");
    assert_eq!(guest.open(one, READ_ONLY), Err(Errno::STALE));
    let kept = guest.find("share/kept");
    assert_eq!(guest.alter(kept), [Some(Errno::ROFS); 6]);
    assert_eq!(guest.alter(two), [Some(Errno::STALE); 6]);
}

/// Otherwise a guest could hold a draft open, and change its mode or its length once the host has adopted it.
#[test]
fn a_descriptor_for_reading_is_no_way_to_change_a_file_that_has_since_been_protected() {
    let scratch = Scratch::with(&["share/draft"]);
    let (mut guest, _) = Guest::mount(VolumeSpec { read_only: paths(&["kept"]), ..scratch.volume("share") });
    let draft = guest.open_path("share/draft", READ_ONLY);
    scratch.rename("share/draft", "share/kept");
    guest.find("share/kept");
    assert!(guest.truncate(draft.node, 0).is_err());
    assert_eq!(scratch.read("share/kept"), "share/draft");
}
