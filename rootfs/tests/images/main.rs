//! Images made from tar archives, judged by erofs-utils.

mod fixtures;
mod refusals;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fixtures::{Image, TIME, Tar, header};
use tar::EntryType::{Block, Char, Directory, Fifo, Link, Regular, Symlink};

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8 + 1).collect()
}

#[test]
fn files_keep_their_data_in_whole_blocks_and_the_image_is_reproducible() {
    let mut contents = [0, 1, 4095, 4096, 4097, 256 << 10, (1 << 20) + 7].map(pattern).to_vec();
    contents.push([pattern(10), vec![0; 1 << 20], pattern(10), vec![0; 1 << 20]].concat());
    let named = || contents.iter().map(|data| (data.len().to_string(), data));
    let build = || named().fold(Tar::new(), |tar, (name, data)| tar.file(name, data)).image();

    let image = build();
    let tree = image.extract();
    for (name, data) in named() {
        assert!(fs::read(tree.join(&name)).unwrap() == *data, "{name}");
        assert_eq!(image.inode(&name, ["Layout"]), ["0"], "only this layout gets DAX");
    }
    assert_eq!(image.blob.file.metadata().unwrap().len() % (2 << 20), 0);
    assert_eq!(build().blob.digest, image.blob.digest);
}

#[test]
fn a_file_may_be_larger_than_4_gib() {
    let size = (4 << 30) + 5;
    let mut big = header(Regular, size);
    big.set_path("big").unwrap();
    big.set_cksum();
    let after = Tar::new().file("after", "end").bytes();
    let data = io::repeat(0).take(size.next_multiple_of(512));
    let image = Image::of(big.as_bytes().chain(data).chain(after.as_slice()));
    assert_eq!(image.inode("/big", ["Size"]), [size.to_string()]);
    assert_eq!(image.inode("/after", ["Size"]), ["3"]);
}

#[test]
fn owners_modes_and_times_survive() {
    let mut setuid = header(Regular, 0);
    setuid.set_mode(0o6751);
    setuid.set_uid(1000);
    setuid.set_gid(42);
    let tar = Tar::new().file("plain", "").member("setuid", setuid, b"");
    let tar = tar.pax(&[("uid", b"4000000000"), ("gid", b"70000")]).file("wide", "");
    let image = tar.pax(&[("mtime", b"86400.25")]).file("old", "").image();

    assert_eq!(image.inode("/setuid", ["Uid", "Gid", "Inode size"]), ["1000", "42", "32"]);
    assert_eq!(image.raw_inode("/setuid")[4..6], 0o106_751_u16.to_le_bytes());
    assert_eq!(image.inode("/wide", ["Uid", "Gid"]), ["4000000000", "70000"]);
    assert!(image.run("dump.erofs", &["--path=/old"]).contains("1970-01-02 00:00:00.250000000"));
    assert_eq!(fs::metadata(image.extract().join("plain")).unwrap().mtime(), TIME as i64);
}

#[test]
fn devices_and_fifos_keep_their_type_and_number() {
    let device = |kind, major, minor| {
        let mut header = header(kind, 0);
        header.set_device_major(major).unwrap();
        header.set_device_minor(minor).unwrap();
        header
    };
    let tar = Tar::new().member("c", device(Char, 1, 3), b"").member("b", device(Block, 0xabc, 0x12345), b"");
    let image = tar.member("p", header(Fifo, 0), b"").image();
    for (path, mode, number) in [("/c", 0o20755, 0x103), ("/b", 0o60755, 0x123a_bc45), ("/p", 0o10755, 0)] {
        let inode = image.raw_inode(path);
        assert_eq!(inode[4..6], u16::to_le_bytes(mode));
        assert_eq!(inode[16..20], u32::to_le_bytes(number));
    }
}

#[test]
fn extended_attributes_may_hold_any_bytes() {
    let records: [(&str, &[u8]); 3] = [
        ("SCHILY.xattr.security.capability", b"\x01\0\n\xff\n"),
        ("SCHILY.xattr.user.a", b""),
        ("SCHILY.xattr.com.apple.provenance", b"not for Linux"),
    ];
    let tar = Tar::new().file("unaligned", "x").pax(&records).file("small", "data");
    let tar = tar.pax(&[("SCHILY.xattr.user.big", &pattern(9000))]).member("big", header(Directory, 0), b"");
    let image = tar.file("big/inside", "found").image();

    let expected =
        [&[0; 12][..], b"\x0a\x06\x05\0capability\x01\0\n\xff\n\0", b"\x01\x01\0\0a\0\0\0"].concat();
    assert_eq!(image.inode("/small", ["Xattr size"]), [expected.len().to_string()]);
    assert_eq!(image.raw_inode("/small")[32..][..expected.len()], expected);
    assert_eq!(image.raw_inode("/big")[32 + 12 + 4 + 3..][..9000], pattern(9000));
    assert_eq!(fs::read(image.extract().join("big/inside")).unwrap(), b"found");
}

#[test]
fn hard_links_share_an_inode_and_outlive_a_replaced_name() {
    let tar = Tar::new().file("a", "old").link(Link, "d/b", "a").link(Link, "d/e/c", "./d/b");
    let image = tar.file("a", "new").image();
    assert_eq!(image.inode("/d/b", ["NID"]), image.inode("/d/e/c", ["NID"]));
    for (path, links) in [("/a", "1"), ("/d/b", "2"), ("/d", "3"), ("/d/e", "2")] {
        assert_eq!(image.inode(path, ["Links"]), [links], "{path}");
    }
    let tree = image.extract();
    assert_eq!(fs::read(tree.join("a")).unwrap(), b"new");
    assert_eq!(fs::read(tree.join("d/e/c")).unwrap(), b"old");
}

#[test]
fn symbolic_links_of_any_length_keep_their_target() {
    let targets = [1, 100, 4064, 4065, 4095].map(|length| (length.to_string(), "t".repeat(length)));
    let image = targets.iter().fold(Tar::new(), |tar, (name, to)| tar.link(Symlink, name, to)).image();
    let tree = image.extract();
    for (name, target) in targets {
        assert_eq!(fs::read_link(tree.join(name)).unwrap(), Path::new(&target));
    }
}

#[test]
fn paths_follow_symbolic_links_but_stay_in_the_root() {
    let tar = Tar::new().link(Symlink, "lib", "usr/lib").file("lib/one", "1");
    let tar = tar.link(Symlink, "usr/absolute", "/etc").file("usr/absolute/two", "2");
    let tar = tar.link(Symlink, "usr/up", "../../../var").file("usr/up/three", "3");
    let tar = tar.pax(&[("path", b"/usr/../four")]).file("ignored", "4");
    let image = tar.member("usr", header(Directory, 0), b"").image();
    let tree = image.extract();
    for (path, data) in [("usr/lib/one", "1"), ("etc/two", "2"), ("var/three", "3"), ("four", "4")] {
        assert_eq!(fs::read_to_string(tree.join(path)).unwrap(), data);
    }
}

#[test]
fn a_big_folder_lists_its_odd_names_in_the_order_that_linux_searches() {
    let mut names = BTreeSet::from([&b"!"[..], b"-", b".-", b"...", b"\xff\xfe", b"a\nb"].map(Vec::from));
    names.extend((0..3000).map(|index| format!("{index:x<width$}", width = index % 256).into_bytes()));
    let path = |name| Path::new("d").join(OsStr::from_bytes(name));
    let image = names.iter().rev().fold(Tar::new(), |tar, name| tar.file(path(name), "")).image();

    let extracted = fs::read_dir(image.extract().join("d")).unwrap();
    assert!(names == extracted.map(|entry| entry.unwrap().file_name().into_encoded_bytes()).collect());
    names.extend([b".".to_vec(), b"..".to_vec()]);
    let sorted: Vec<_> = names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
    let listing = image.run("dump.erofs", &["--ls", "--path=/d"]);
    let mut rest = listing.as_str();
    for name in sorted {
        rest = rest.split_once(&format!("  {name}\n")).unwrap_or_else(|| panic!("{name} is misplaced")).1;
    }
}

#[test]
fn listings_may_end_anywhere_near_the_end_of_a_block() {
    // With `.` and `..`, fifteen names of 250 bytes take 3957 bytes; the last one adds 12 and its length.
    let lengths = 90..=130;
    let mut tar = Tar::new();
    for length in lengths.clone() {
        tar = (0..15).fold(tar, |tar, index| tar.file(format!("{length}/{index:0250}"), ""));
        tar = tar.file(format!("{length}/{}", "z".repeat(length)), "last");
    }
    let image = tar.image();
    let tree = image.extract();
    for length in lengths {
        let folder = tree.join(length.to_string());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 16);
        assert_eq!(fs::read(folder.join("z".repeat(length))).unwrap(), b"last");
    }
}

#[test]
fn a_small_folder_shares_a_block_with_its_files_inodes() {
    let image = (0..50).fold(Tar::new(), |tar, index| tar.file(format!("etc/{index}"), "data")).image();
    for path in ["/", "/etc", "/etc/0", "/etc/9"] {
        let [number] = image.inode(path, ["NID"]);
        assert!((1..4096 / 32).contains(&number.parse().unwrap()), "{path} is inode {number}");
    }
}
