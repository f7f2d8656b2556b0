//! Makes tar archives, and looks into images through erofs-utils.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use tar::{Builder, EntryType, Header};
use tempfile::TempDir;
use thawbox_rootfs::{Error, image_from_tar};
use thawbox_store::{Blob, Blobs};

pub const TIME: u64 = 1_700_000_000;

pub fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(TIME);
    header.set_cksum();
    header
}

pub struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn member(mut self, path: impl AsRef<Path>, mut header: Header, data: &[u8]) -> Self {
        self.0.append_data(&mut header, path, data).unwrap();
        self
    }

    pub fn file(self, path: impl AsRef<Path>, data: impl AsRef<[u8]>) -> Self {
        self.member(path, header(EntryType::Regular, data.as_ref().len() as u64), data.as_ref())
    }

    pub fn link(mut self, kind: EntryType, path: &str, target: &str) -> Self {
        self.0.append_link(&mut header(kind, 0), path, target).unwrap();
        self
    }

    /// Adds records that apply to the next member.
    pub fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }

    pub fn image(self) -> Image {
        Image::of(self.bytes().as_slice())
    }
}

/// An image that `fsck.erofs` accepts.
pub struct Image {
    folder: TempDir,
    pub blob: Blob,
}

impl Image {
    pub fn of(stream: impl Read) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let blob = image_from_tar(stream, &Blobs::new(folder.path().join("blobs"))).unwrap();
        let image = Self { folder, blob };
        image.run("fsck.erofs", &[]);
        image
    }

    pub fn extract(&self) -> PathBuf {
        self.run("fsck.erofs", &["--extract=tree"]);
        self.folder.path().join("tree")
    }

    /// The word after each label in what `dump.erofs` says of `path`.
    pub fn inode<const N: usize>(&self, path: &str, labels: [&str; N]) -> [String; N] {
        let text = self.run("dump.erofs", &[&format!("--path={path}")]);
        labels.map(|label| {
            let (_, rest) = text.split_once(&format!("{label}:")).unwrap_or_else(|| panic!("{text}"));
            rest.split_whitespace().next().unwrap().to_owned()
        })
    }

    /// The image from the inode of `path` on, for what erofs-utils cannot show.
    pub fn raw_inode(&self, path: &str) -> Vec<u8> {
        let [number] = self.inode(path, ["NID"]);
        let mut bytes = fs::read(&self.blob.path).unwrap();
        let table_block = u32::from_le_bytes(bytes[1024 + 40..][..4].try_into().unwrap());
        bytes.split_off(table_block as usize * 4096 + number.parse::<usize>().unwrap() * 32)
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(program);
        command.env("PATH", "/usr/bin:/usr/sbin").env("TZ", "UTC").current_dir(self.folder.path());
        let output = command.args(arguments).arg(&self.blob.path).output().expect("install erofs-utils");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

/// Why the stream is refused. Nothing may be left of the attempt.
pub fn refusal(stream: &[u8]) -> Error {
    let folder = tempfile::tempdir().unwrap();
    let error = image_from_tar(stream, &Blobs::new(folder.path().to_owned())).unwrap_err();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    error
}
