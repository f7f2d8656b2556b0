//! Archives that must not become images.

use tar::EntryType::{self, Link, Symlink};
use thawbox_rootfs::{Error, Problem};

use crate::fixtures::{Tar, header, refusal};

fn problem(stream: &[u8]) -> Problem {
    match refusal(stream) {
        Error::Member { problem, .. } => problem,
        other => panic!("{other}"),
    }
}

fn file_with(key: &str, value: &[u8]) -> Tar {
    Tar::new().pax(&[(key, value)]).file("file", "data")
}

#[test]
fn a_path_that_climbs_out_is_named() {
    assert_eq!(
        refusal(&file_with("path", b"a/../../escape").bytes()).to_string(),
        "cannot put \"a/../../escape\" into the image: its path climbs out of the root"
    );
}

#[test]
fn bad_members_are_refused_with_their_cause() {
    let cases = [
        (file_with("path", b"/../a"), Problem::Climbs),
        (Tar::new().link(Link, "a", "../b"), Problem::Climbs),
        (file_with("path", &[b'n'; 256]), Problem::BadName),
        (file_with("path", b"a\0b"), Problem::BadName),
        (file_with("path", b"."), Problem::RootNotFolder),
        (Tar::new().file("a", "").file("a/b", ""), Problem::NotInFolder),
        (Tar::new().link(Symlink, "a", "a").file("a/b", ""), Problem::LinkLoop),
        (Tar::new().link(Link, "a", "missing"), Problem::BadHardLink),
        (Tar::new().file("d/f", "").link(Link, "d/a", "d"), Problem::BadHardLink),
        (Tar::new().link(Symlink, "a", &"t".repeat(4096)), Problem::BadSymlink),
        (file_with("uid", b"4294967296"), Problem::BadField("uid")),
        (file_with("mtime", b"noon"), Problem::BadField("mtime")),
        (file_with("size", b"many"), Problem::BadField("size")),
        (file_with("SCHILY.xattr.user.a", &[1; 65536]), Problem::XattrsTooLarge),
        (file_with("GNU.sparse.major", b"1"), Problem::PaxSparse),
        (
            file_with("SCHILY.acl.access", b"user::rw-,user:7:rw-,group::---,mask::rw-,other::---"),
            Problem::TextAcl,
        ),
        (file_with("SCHILY.acl.default", b"user::rwx,group::---,other::---"), Problem::TextAcl),
        (Tar::new().member("a", header(EntryType::new(b'M'), 0), b""), Problem::UnknownType('M')),
    ];
    for (tar, expected) in cases {
        assert_eq!(problem(&tar.bytes()), expected);
    }
}

#[test]
fn streams_that_are_not_whole_archives_are_refused() {
    let whole = Tar::new().file("a", [1; 2048]).bytes();
    assert_eq!(problem(&whole[..1024]), Problem::CutShort);
    let huge_header = file_with("comment", &vec![1; 2 << 20]).bytes();
    for stream in [&whole[..100], &whole[..512 + 2048], &[], &[b'x'; 1024], &huge_header] {
        assert!(matches!(refusal(stream), Error::Archive(_)), "{} bytes", stream.len());
    }
}
