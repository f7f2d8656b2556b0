//! The guest sees the owners and modes that it has set, and the host sees no new owner.

use std::os::unix::fs::MetadataExt;

use libc::S_IFIFO;
use rustix::io::Errno;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;
use thawbox_virtiofs::Server;

use crate::Guest;

const MAX_FILES: usize = 262_144;
const MAX_DISTINCT: u32 = 4096;

fn owner(guest: &mut Guest, path: &str) -> (u32, u32) {
    let node = guest.find(path);
    let (uid, gid, _) = guest.ownership(node);
    (uid, gid)
}

#[test]
fn an_owner_follows_its_file_through_moves_links_and_forks_and_is_seen_by_nobody_else() {
    let scratch = Scratch::with(&["share/folder/file", "share/other"]);
    let on_host = || scratch.path("share/folder").metadata().map(|file| (file.uid(), file.gid())).unwrap();
    let before = on_host();
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let [folder, file] = ["share/folder", "share/folder/file"].map(|path| guest.find(path));
    guest.chown(folder, 5, 6).unwrap();
    assert_eq!(owner(&mut guest, "share/folder/file"), (0, 0));
    guest.chown(file, 7, 8).unwrap();
    guest.link((root, "twin"), file).unwrap();
    guest.unlink((folder, "file")).unwrap();
    guest.send(FORGET, file, &[u64::MAX], &[]);

    scratch.rename("share/twin", "share/moved");

    let mut copy = guest.fork(&[scratch.volume("share")]);
    let paths = ["share/folder", "share/moved", "share/other"];
    assert_eq!(paths.map(|path| owner(&mut copy, path)), [(5, 6), (7, 8), (0, 0)]);
    let (mut stranger, _) = Guest::mount(scratch.volume("share"));
    assert_eq!(paths.map(|path| owner(&mut stranger, path)), [(0, 0); 3]);
    assert_eq!(on_host(), before);

    scratch.rename("share/other", "share/moved");
    assert_eq!(owner(&mut copy, "share/moved"), (0, 0));
}

#[test]
fn a_new_file_belongs_to_its_creator_and_to_the_group_of_a_setgid_folder() {
    let scratch = Scratch::with(&["share/team/"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let team = guest.find("share/team");
    guest.chown(team, 0, 9).unwrap();
    guest.chmod(team, 0o2775).unwrap();
    guest.user = (5, 6);
    for (folder, gid, inherited) in [(root, 6, 0), (team, 9, 0o2000)] {
        let nodes = [
            guest.create((folder, "file"), 0o4755).unwrap().node,
            guest.mkdir((folder, "folder")).unwrap(),
            guest.mknod((folder, "fifo"), S_IFIFO | 0o600, 0).unwrap(),
            guest.symlink((folder, "link"), "file").unwrap(),
        ];
        let expected = [0o4755, 0o755 | inherited, 0o600, 0o777].map(|mode| (5, gid, mode));
        assert_eq!(nodes.map(|node| guest.ownership(node)), expected);
    }
}

#[test]
fn setuid_and_setgid_last_in_the_guest_until_a_write_or_a_chmod_on_the_host() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", READ_WRITE);
    guest.chmod(file.node, 0o7755).unwrap();
    guest.write(file, 0, "by root").unwrap();
    assert_eq!((guest.ownership(file.node).2, scratch.mode("share/file")), (0o7755, 0o1755));
    // The flag is FUSE_WRITE_KILL_SUIDGID.
    guest.ask(WRITE, file.node, &[file.handle, 0, pair(1, 4), 0, 0], &["x"]).unwrap();
    assert_eq!(guest.ownership(file.node).2, 0o1755);

    guest.chmod(file.node, 0o4755).unwrap();
    scratch.chmod("share/file", 0o644);
    assert_eq!(guest.ownership(file.node).2, 0o644);
}

#[test]
fn a_removed_file_keeps_its_owner_until_it_is_closed() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    guest.user = (5, 6);
    // Each has an owner of its own, so any that stayed would fill the table.
    for uid in 1..=MAX_DISTINCT + 1 {
        guest.user.0 = uid;
        let file = guest.create((root, "file"), 0o644).unwrap();
        guest.unlink((root, "file")).unwrap();
        assert_eq!(guest.ownership(file.node), (uid, 6, 0o644));
        guest.release(file);
    }
}

#[test]
fn past_the_limit_a_new_owner_is_refused_and_nothing_is_made() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    for uid in 1..=MAX_DISTINCT {
        guest.user = (uid, 0);
        guest.symlink((root, &uid.to_string()), "target").unwrap();
    }
    guest.user = (0, 1);
    assert_eq!(guest.mkdir((root, "new")), Err(Errno::NOSPC));
    assert_eq!(guest.chown(root, 0, 1), Err(Errno::NOSPC));
    assert!(!scratch.path("share/new").exists());
    assert_eq!([owner(&mut guest, "share"), owner(&mut guest, "share/7")], [(0, 0), (7, 0)]);
}

#[test]
fn the_owners_of_files_that_the_host_has_removed_make_room_for_others() {
    let scratch = Scratch::with(&[]);
    let mut server = Server::new(&[scratch.volume("share")]).unwrap();
    // One owner, and as many files with it as there can be, none of which exists.
    let overrides = (vec![(Some((5_u32, 6_u32)), None::<()>)], vec![(1_u64, 0_u8); MAX_FILES]);
    let state = [server.save(), postcard::to_stdvec(&overrides).unwrap()].concat();
    server.restore(&state).unwrap();
    assert!(server.save().len() > MAX_FILES);

    let mut guest = Guest::of(server.into());
    let root = guest.find("share");
    guest.chown(root, 7, 8).unwrap();
    assert_eq!(owner(&mut guest, "share"), (7, 8));
    assert!(guest.connection.server.save().len() < 4096);
}
