//! The guest can leave nothing that would give privileges to someone on the host.

use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_IFSOCK};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::Errno;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;

use crate::Guest;

#[test]
fn no_device_node_or_whiteout_can_be_made() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("");
    // Device 0 is a whiteout, which any user may make. Major 60 is kept for local use.
    for device in [0, 60 << 8] {
        for kind in [S_IFCHR, S_IFBLK, S_IFDIR, S_IFLNK, libc::S_IFMT] {
            assert_eq!(guest.mknod((root, "new"), kind | 0o666, device), Err(Errno::PERM));
        }
    }
    for flags in [WHITEOUT, WHITEOUT | 1, WHITEOUT | EXCHANGE] {
        assert_eq!(guest.rename2((root, "file"), (root, "new"), flags), Err(Errno::INVAL));
    }
    assert_eq!(scratch.fingerprint(""), before);
    guest.create((root, "new"), S_IFCHR | 0o644).unwrap();
    assert!(scratch.path("share/new").is_file());
}

#[test]
fn a_device_node_of_the_hosts_is_not_opened_linked_or_opened_up() {
    let scratch = Scratch::with(&[]);
    mknodat(CWD, scratch.path("share/device"), FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, 0)
        .unwrap();
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let device = guest.find("share/device");
    assert_eq!(guest.open(device, READ_ONLY), Err(Errno::ACCESS));
    assert_eq!(guest.link((root, "twin"), device), Err(Errno::PERM));
    let _ = guest.chmod(device, 0o666);
    assert_eq!(scratch.mode("share/device"), 0o600, "every user of the host could use the device");
}

#[test]
fn a_fifo_or_a_socket_can_be_made_but_is_never_opened_on_the_host() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    for (name, kind) in [("fifo", S_IFIFO), ("socket", S_IFSOCK)] {
        let node = guest.mknod((root, name), kind | 0o666, 0).unwrap();
        for access in [READ_ONLY, WRITE_ONLY, READ_WRITE] {
            assert_eq!(guest.open(node, access), Err(Errno::ACCESS));
        }
        assert_eq!(guest.truncate(node, 0), Err(Errno::ACCESS));
        assert_eq!(guest.list(READDIR, node), Err(Errno::NOTDIR));
        assert!(guest.create((root, name), 0o644).is_err());
    }
}

#[test]
fn no_file_becomes_setuid_or_setgid() {
    let scratch = Scratch::with(&["share/by-name", "share/while-open"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    guest.create((root, "created"), 0o6755).unwrap();
    guest.mknod((root, "made"), S_IFREG | 0o6755, 0).unwrap();
    for node in [guest.find("share/by-name"), guest.open_path("share/while-open", READ_ONLY).node] {
        guest.chmod(node, S_IFDIR | 0o6755).unwrap();
    }
    for name in ["created", "made", "by-name", "while-open"] {
        assert_eq!(scratch.mode(&format!("share/{name}")), 0o755, "{name}");
    }
}

#[test]
fn a_setuid_file_of_the_hosts_is_not_linked_and_loses_its_bits_when_changed() {
    let scratch = Scratch::with(&["share/written", "share/cut", "share/read"]);
    for path in ["share/written", "share/cut", "share/read"] {
        scratch.chmod(path, 0o6755);
    }
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let read = guest.open_path("share/read", READ_ONLY | libc::O_TRUNC as u32);
    assert_eq!(guest.link((root, "twin"), read.node), Err(Errno::PERM));
    assert!(guest.write(read, 0, "payload").is_err() && guest.fallocate(read, 99, 0).is_err());
    assert_eq!((scratch.mode("share/read"), &*scratch.read("share/read")), (0o6755, "share/read"));

    let written = guest.open_path("share/written", WRITE_ONLY);
    let cut = guest.find("share/cut");
    guest.write(written, 0, "payload").unwrap();
    guest.truncate(cut, 1).unwrap();
    assert_eq!([scratch.mode("share/written"), scratch.mode("share/cut")], [0o755; 2]);
}

/// As when the host's `make install` finishes a file that the guest has put there. Linux clears the bits at
/// a write, except for root.
#[test]
fn a_file_that_becomes_setuid_while_it_is_open_loses_its_bits_at_the_next_write() {
    let scratch = Scratch::with(&["share/program"]);
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/program", WRITE_ONLY);
    scratch.chmod("share/program", 0o6755);
    guest.write(file, 0, "payload").unwrap();
    assert_eq!(scratch.mode("share/program"), 0o755);
}
