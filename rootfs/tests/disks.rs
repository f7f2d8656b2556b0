//! Empty disks, judged by e2fsprogs' own checker.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use thawbox_rootfs::{DISK_BYTES, Error, format_disk};
use thawbox_store::Digest;

fn e2fsprogs(program: &str, option: &str, disk: &Path) -> String {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/sbin").args([option, "/proc/self/fd/0"]);
    let output = command.stdin(File::open(disk).unwrap()).output().expect("install e2fsprogs");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn disks_of_every_size_are_sound_and_nearly_all_holes() {
    let odd = (128 << 20) + 5000;
    for (bytes, most_kib) in [(16 << 20, 256), (odd, 256), (10 << 30, 256), (1 << 40, 2048)] {
        let folder = tempfile::tempdir().unwrap();
        let disk = folder.path().join("-a disk?offset=512");
        format_disk(&disk, bytes).unwrap();
        let metadata = fs::metadata(&disk).unwrap();
        assert_eq!(metadata.len(), bytes);
        assert!(metadata.blocks() / 2 <= most_kib, "{bytes} bytes take {} sectors", metadata.blocks());
        e2fsprogs("e2fsck", "-fn", &disk);

        let summary = e2fsprogs("dumpe2fs", "-h", &disk);
        let field = |name| summary.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        assert_eq!(field("Block size:"), "4096");
        assert_eq!(field("Reserved block count:"), "0");
        assert!(field("Inode count:").parse::<u64>().unwrap() >= bytes / 8192);
        for unwanted in ["has_journal", "resize_inode", "Backup block groups"] {
            assert!(!summary.contains(unwanted), "{summary}");
        }
    }
}

#[test]
fn the_same_size_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty"), "").unwrap();
    let [first, second] = ["missing", "empty"].map(|name| {
        let disk = folder.path().join(name);
        format_disk(&disk, *DISK_BYTES.start()).unwrap();
        assert!(e2fsprogs("dumpe2fs", "-h", &disk).contains("Sat Aug  9 "));
        Digest::of_reader(File::open(disk).unwrap()).unwrap()
    });
    assert_eq!(first, second);
}

#[test]
fn bad_sizes_and_files_with_content_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let disk = folder.path().join("disk");
    for bytes in [0, DISK_BYTES.start() - 1, DISK_BYTES.end() + 1] {
        assert!(matches!(format_disk(&disk, bytes), Err(Error::DiskSize(_))));
        assert!(!disk.exists());
    }
    fs::write(&disk, "precious").unwrap();
    assert!(matches!(format_disk(&disk, 1 << 30), Err(Error::DiskExists(_))));
    assert_eq!(fs::read(&disk).unwrap(), b"precious");
}
