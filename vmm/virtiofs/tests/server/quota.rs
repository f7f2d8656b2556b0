//! A volume holds no more than its quota. Each name costs a block, and each file its length.

use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;

use crate::Guest;

const BLOCK: u64 = 4096;
const BLOCKS: u64 = 20;

fn limited(scratch: &Scratch) -> (Guest, u64) {
    Guest::mount(VolumeSpec { quota: Some(BLOCKS * BLOCK), ..scratch.volume("share") })
}

fn free_blocks(guest: &mut Guest, root: u64) -> u64 {
    word(&guest.ask(STATFS, root, &[], &[]).unwrap(), 16)
}

fn filled(guest: &mut Guest, at: At, blocks: u64) -> File {
    let file = guest.create(at, 0o644).unwrap();
    guest.append(file, &"x".repeat((blocks * BLOCK) as usize)).unwrap();
    file
}

#[test]
fn writes_and_appends_stop_at_the_quota_which_counts_what_was_there() {
    let scratch = Scratch::with(&["share/folder/old"]);
    let (mut guest, root) = limited(&scratch);
    let file = filled(&mut guest, (root, "new"), BLOCKS - 4);
    assert_eq!(free_blocks(&mut guest, root), 0);
    assert_eq!(guest.append(file, "x"), Err(Errno::DQUOT));
    assert_eq!(guest.write(file, (BLOCKS - 4) * BLOCK - 1, "xx"), Err(Errno::DQUOT));
    guest.write(file, 0, "overwriting is free").unwrap();
    assert_eq!(scratch.read("share/new").len() as u64, (BLOCKS - 4) * BLOCK);
}

#[test]
fn holes_and_reserved_space_count() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = limited(&scratch);
    let file = guest.create((root, "sparse"), 0o644).unwrap();
    for length in [BLOCKS * BLOCK, 2 * BLOCKS * BLOCK] {
        let growth = [
            guest.write(file, length, "x"),
            guest.truncate(file.node, length),
            guest.ftruncate(file, length),
        ];
        assert_eq!(growth, [Err(Errno::DQUOT); 3]);
        for mode in [0, libc::FALLOC_FL_ZERO_RANGE] {
            assert_eq!(guest.fallocate(file, length, mode), Err(Errno::DQUOT));
            assert_eq!(
                guest.fallocate(file, length, mode | libc::FALLOC_FL_KEEP_SIZE),
                Err(Errno::OPNOTSUPP)
            );
        }
    }
    for length in [i64::MAX as u64, u64::MAX] {
        assert!(guest.write(file, length, "x").is_err() && guest.truncate(file.node, length).is_err());
    }
    assert_eq!((guest.size(file.node), free_blocks(&mut guest, root)), (Ok(0), BLOCKS - 1));
    guest.fallocate(file, 5 * BLOCK, 0).unwrap();
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 6);
}

#[test]
fn names_count_even_with_nothing_behind_them() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = limited(&scratch);
    let made = (0..1000).filter(|number| guest.create((root, &number.to_string()), 0o644).is_ok());
    assert_eq!(made.count() as u64, BLOCKS);
    assert_eq!(guest.put((root, "more"), (root, "0"))[..5], [Some(Errno::DQUOT); 5]);
    guest.unlink((root, "1")).unwrap();
    guest.mkdir((root, "instead")).unwrap();
}

#[test]
fn a_removed_file_counts_until_it_is_closed() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = limited(&scratch);
    let removed = filled(&mut guest, (root, "removed"), 5);
    let replaced = filled(&mut guest, (root, "replaced"), 5);
    let second = guest.open(removed.node, READ_ONLY).unwrap();
    guest.unlink((root, "removed")).unwrap();
    guest.symlink((root, "link"), "target").unwrap();
    guest.rename((root, "link"), (root, "replaced")).unwrap();
    guest.send(FORGET, removed.node, &[u64::MAX], &[]);
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 11);

    guest.ftruncate(removed, (BLOCKS - 6) * BLOCK).unwrap();
    assert_eq!(guest.append(removed, "x"), Err(Errno::DQUOT));
    guest.release(removed);
    assert_eq!(guest.append(replaced, "x"), Err(Errno::DQUOT));
    guest.release(second);
    guest.release(replaced);
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 1);
}

#[test]
fn an_open_file_counts_even_if_another_sandbox_has_removed_it() {
    let scratch = Scratch::with(&[]);
    let (mut holder, root) = limited(&scratch);
    let (mut remover, other_root) = limited(&scratch);
    let file = filled(&mut remover, (other_root, "held"), BLOCKS - 1);
    remover.release(file);
    holder.open_path("share/held", READ_ONLY);
    remover.unlink((other_root, "held")).unwrap();
    assert_eq!(free_blocks(&mut holder, root), 1);
}

#[test]
fn what_is_given_up_or_fails_is_refunded_once() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = limited(&scratch);
    filled(&mut guest, (root, "ballast"), 4);
    let file = filled(&mut guest, (root, "file"), 10);
    guest.ftruncate(file, 5 * BLOCK).unwrap();
    guest.release(file);
    guest.link((root, "twin"), file.node).unwrap();
    assert_eq!(guest.mkdir((root, "twin")), Err(Errno::EXIST));
    guest.rename((root, "twin"), (root, "file")).unwrap();
    guest.rename2((root, "twin"), (root, "ballast"), EXCHANGE).unwrap();
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 12);
    guest.unlink((root, "file")).unwrap();
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 11);
    guest.unlink((root, "ballast")).unwrap();
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - 5);
}

/// Only a file system that never shrinks a folder, as ext4, could fail this.
#[test]
fn a_folder_that_has_been_filled_and_emptied_counts_with_its_length() {
    let scratch = Scratch::with(&["share/folder/"]);
    let names: Vec<_> = (0..100).map(|number| format!("share/folder/{number:0255}")).collect();
    for name in &names {
        scratch.write(name, "");
    }
    for name in &names {
        std::fs::remove_file(scratch.path(name)).unwrap();
    }
    let blocks = scratch.path("share/folder").metadata().unwrap().len().div_ceil(BLOCK).max(1);
    let (mut guest, root) = limited(&scratch);
    assert_eq!(free_blocks(&mut guest, root), BLOCKS - blocks);
}
