//! Nothing outside a volume can be reached.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;
use thawbox_virtiofs::Server;

use crate::Guest;

#[test]
fn a_name_that_could_lead_elsewhere_is_refused_by_every_operation() {
    let scratch = Scratch::with(&["share/spare", "share/folder/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("");
    let absolute = scratch.path("outside/secret");
    let names = ["", ".", "..", "../outside/secret", "../new", "folder/file", "folder/", "\0spare", "..\0x"];
    for name in names.into_iter().chain(absolute.to_str()) {
        for folder in [root, guest.find("share/folder")] {
            assert_eq!(guest.lookup((folder, name)), Err(Errno::INVAL), "{name:?}");
            assert_eq!(guest.put((folder, name), (root, "spare")), [Some(Errno::INVAL); 8], "{name:?}");
            assert_eq!(guest.take((folder, name), (root, "spare")), [Some(Errno::INVAL); 4], "{name:?}");
        }
        assert_eq!(guest.lookup((ROOT, name)), Err(Errno::INVAL), "{name:?}");
    }
    assert_eq!(guest.put((root, &"n".repeat(256)), (root, "spare")), [Some(Errno::NAMETOOLONG); 8]);
    assert_eq!(scratch.fingerprint(""), before);
    assert_eq!(guest.lookup((root, "spare\0/../../outside")), guest.lookup((root, "spare")));
}

#[test]
fn a_symbolic_link_is_only_text() {
    let scratch = Scratch::with(&["share/spare"]);
    scratch.symlink("share/to-file", "outside/secret");
    scratch.symlink("share/dangling", "outside/new");
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("outside");

    let to_folder = guest.symlink((root, "to-folder"), "../outside").unwrap();
    assert_eq!(guest.ask(READLINK, to_folder, &[], &[]).unwrap(), b"../outside");
    assert_eq!(guest.lookup((to_folder, "secret")), Err(Errno::NOTDIR));
    assert_eq!(guest.list(READDIR, to_folder), Err(Errno::NOTDIR));
    assert_eq!(guest.put((to_folder, "new"), (root, "spare")), [Some(Errno::NOTDIR); 8]);
    assert_eq!(guest.take((to_folder, "secret"), (root, "spare")), [Some(Errno::NOTDIR); 4]);

    let to_file = guest.find("share/to-file");
    assert!(guest.open(to_file, READ_ONLY).is_err());
    assert!(
        matches!(guest.alter(to_file), [Some(_), Some(_), Some(_), Some(_), None, None]),
        "only its own times and owner"
    );
    assert!(
        guest.create((root, "to-file"), 0o644).is_err() && guest.create((root, "dangling"), 0o644).is_err()
    );
    guest.link((root, "twin"), to_file).unwrap();
    assert!(scratch.path("share/twin").is_symlink());
    assert_eq!(scratch.fingerprint("outside"), before);
}

#[test]
fn a_link_in_the_place_of_a_known_folder_or_file_is_not_followed() {
    let scratch = Scratch::with(&["share/spare", "share/file", "share/folder/secret"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let [file, folder, inner] =
        ["share/file", "share/folder", "share/folder/secret"].map(|path| guest.find(path));
    // The links lead to the very files that the guest knows.
    for name in ["file", "folder"] {
        scratch.rename(&format!("share/{name}"), &format!("outside/{name}"));
        scratch.symlink(&format!("share/{name}"), &format!("outside/{name}"));
    }
    let before = scratch.fingerprint("outside");
    for node in [file, inner] {
        assert_eq!(guest.open(node, READ_ONLY), Err(Errno::STALE));
        assert_eq!(guest.alter(node), [Some(Errno::STALE); 6]);
        assert_eq!(guest.link((root, "twin"), node), Err(Errno::STALE));
    }
    assert_eq!(guest.lookup((folder, "secret")), Err(Errno::STALE));
    assert_eq!(guest.put((folder, "new"), (root, "spare")), [Some(Errno::STALE); 8]);
    assert_eq!(scratch.fingerprint("outside"), before);
}

#[test]
fn a_folder_that_is_moved_out_is_lost_until_it_comes_back() {
    let scratch = Scratch::with(&["share/spare", "share/folder/deep/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let [deep, file] = ["share/folder/deep", "share/folder/deep/file"].map(|path| guest.find(path));
    scratch.rename("share/folder", "outside/folder");
    let before = scratch.fingerprint("outside");
    assert_eq!(guest.list(READDIRPLUS, deep), Err(Errno::STALE));
    assert_eq!(guest.put((deep, "new"), (root, "spare")), [Some(Errno::STALE); 8]);
    assert_eq!(guest.take((deep, "file"), (root, "spare")), [Some(Errno::STALE); 4]);
    assert_eq!(guest.alter(file), [Some(Errno::STALE); 6]);
    assert_eq!(scratch.fingerprint("outside"), before);

    scratch.rename("outside/folder", "share/back");
    guest.find("share/back");
    let file = guest.open(file, READ_ONLY).unwrap();
    assert_eq!(guest.read(file).unwrap(), "share/folder/deep/file");
}

#[test]
fn renames_that_race_with_requests_lead_nowhere_else() {
    let scratch = Scratch::with(&["share/folder/secret", "share/file"]);
    scratch.symlink("share/folder-link", "outside");
    scratch.symlink("share/file-link", "outside/secret");
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("outside");
    let is_over = AtomicBool::new(false);
    let attempt = |guest: &mut Guest, at: At| {
        let node = guest.lookup(at)?;
        let _ = (guest.chmod(node, 0o640), guest.backdate(node), guest.truncate(node, 7));
        let file = guest.open(node, READ_WRITE)?;
        assert!(guest.read(file).unwrap().starts_with("share/"));
        guest.write(file, 0, "share/written").unwrap();
        guest.release(file);
        Reply::Ok(())
    };
    thread::scope(|scope| {
        let requests = scope.spawn(|| {
            let mut won = 0;
            let mut lost = 0;
            while (won < 500 || lost < 500) && !is_over.load(Relaxed) {
                let folder = guest.lookup((root, "folder")).unwrap();
                let _ = (guest.mkdir((folder, "new")), guest.rmdir((folder, "new")));
                for at in [(folder, "secret"), (root, "file")] {
                    *if attempt(&mut guest, at).is_ok() { &mut won } else { &mut lost } += 1;
                }
            }
        });
        let began = std::time::Instant::now();
        while !requests.is_finished() {
            is_over.store(began.elapsed().as_secs() > 60, Relaxed);
            for name in ["share/folder", "share/file"] {
                let link = scratch.path(&format!("{name}-link"));
                renameat_with(CWD, scratch.path(name), CWD, link, RenameFlags::EXCHANGE).unwrap();
            }
        }
    });
    assert!(!is_over.into_inner(), "the requests never met both the files and the links");
    assert_eq!(scratch.fingerprint("outside"), before);
}

#[test]
fn nothing_is_linked_or_moved_from_one_share_to_another() {
    let scratch = Scratch::with(&["share/file", "other/file"]);
    let mut guest = Guest::start(&[scratch.volume("share"), scratch.volume("other")]);
    let [root, other, file] = ["share", "other", "share/file"].map(|path| guest.find(path));
    let before = scratch.fingerprint("");
    assert_eq!(guest.link((other, "new"), file), Err(Errno::XDEV));
    assert_eq!(guest.rename((root, "file"), (other, "new")), Err(Errno::XDEV));
    assert_eq!(guest.rename2((root, "file"), (other, "file"), EXCHANGE), Err(Errno::XDEV));
    assert!(!guest.put((ROOT, "new"), (root, "file")).contains(&None));
    assert!(!guest.take((ROOT, "other"), (root, "file")).contains(&None));
    assert_eq!(guest.list(READDIR, ROOT).unwrap(), ["other", "share"]);
    assert_eq!(scratch.fingerprint(""), before);
}

#[test]
fn a_share_of_one_file_shows_nothing_beside_it() {
    let scratch = Scratch::with(&["share/only", "share/only-not", "share/ONLY", "share/folder/only"]);
    let (mut guest, root) =
        Guest::mount(VolumeSpec { file: Some(b"only".to_vec().into()), ..scratch.volume("share") });
    let before = scratch.fingerprint("");
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(guest.list(opcode, root).unwrap(), ["only"]);
    }
    for name in ["only-not", "ONLY", "folder", "new"] {
        assert_eq!(guest.lookup((root, name)), Err(Errno::NOENT));
        assert_eq!(guest.put((root, name), (root, "only")), [Some(Errno::ACCESS); 8]);
        assert_eq!(guest.take((root, name), (root, "only")), [Some(Errno::NOENT); 4]);
    }
    assert!(guest.unlink((root, "only")).is_err() && !guest.alter(root).contains(&None));
    assert_eq!(scratch.fingerprint(""), before);

    // An editor replaces the file, and the guest never looks its mount up again.
    let node = guest.find("share/only");
    scratch.rename("share/only-not", "share/only");
    let file = guest.open(node, READ_WRITE).unwrap();
    guest.append(file, "!").unwrap();
    assert_eq!(scratch.read("share/only"), "share/only-not!");
}

#[test]
fn a_shared_file_that_becomes_something_else_is_stale() {
    let scratch = Scratch::with(&["share/only", "share/folder/"]);
    let (mut guest, _) =
        Guest::mount(VolumeSpec { file: Some(b"only".to_vec().into()), ..scratch.volume("share") });
    let node = guest.find("share/only");
    scratch.rename("share/only", "share/old");
    scratch.rename("share/folder", "share/only");
    // Linux gives up on an inode whose type changes, and this one is a mount's root.
    assert_eq!(guest.size(node), Err(Errno::STALE));
    assert_eq!(guest.alter(node), [Some(Errno::STALE); 6]);
}

#[test]
fn a_share_whose_folder_has_become_a_link_is_not_opened() {
    let scratch = Scratch::with(&[]);
    scratch.symlink("link", "outside");
    assert!(
        Server::new(&[scratch.volume("link")]).is_err() && Server::new(&[scratch.volume("absent")]).is_err()
    );
}
