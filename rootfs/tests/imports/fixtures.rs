//! Makes images with the usual tools, and imports them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;
use thawbox_rootfs::{Imported, import};
use thawbox_store::Blobs;

use crate::listing::{self, Listing};

pub const REMOVED: &str = "data that a later layer removes";

pub fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_700_000_000);
    header
}

pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn member(mut self, path: impl AsRef<Path>, mut header: Header, data: &str) -> Self {
        self.0.append_data(&mut header, path, data.as_bytes()).unwrap();
        self
    }

    pub fn file(self, path: impl AsRef<Path>, data: &str) -> Self {
        self.member(path, header(EntryType::Regular, 0o644, data.len()), data)
    }

    /// Adds a member for each word: a folder if it ends with a slash, or else an empty file.
    pub fn names(self, words: &str) -> Self {
        words.split(' ').fold(self, |layer, word| {
            if word.ends_with('/') {
                layer.member(word, header(EntryType::Directory, 0o755, 0), "")
            } else {
                layer.file(word, "")
            }
        })
    }

    pub fn link(mut self, kind: EntryType, path: &str, target: &str) -> Self {
        self.0.append_link(&mut header(kind, 0o777, 0), path, target).unwrap();
        self
    }

    /// Adds a record that applies to the next member.
    pub fn pax(mut self, key: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(key, value)]).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// A scratch folder with an OCI layout in `oci`.
pub struct Workshop(TempDir);

impl Workshop {
    pub fn new() -> Self {
        let shop = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        shop.sh("umoci init --layout oci");
        shop
    }

    /// The layout has one image, `v1`, with all that a layer can do.
    pub fn with_sample() -> Self {
        let mut setuid = header(EntryType::Regular, 0o6755, 2);
        setuid.set_uid(1234);
        setuid.set_gid(70000);
        let base = Layer::new()
            .names(
                "./ usr/ usr/lib/ gone/ gone/deep/ gone/deep/a opaque/ opaque/old opaque/sub/ opaque/sub/old",
            )
            .names("was-folder/ was-folder/a was-file tmp/ tmp/kept srv/ srv/app/")
            .member("setuid", setuid, "id")
            .member("fifo", header(EntryType::Fifo, 0o600, 0), "")
            .pax("SCHILY.xattr.user.note", b"a\n\0b")
            .file("noted", "text")
            .file(format!("usr/{}", "long".repeat(60)), "long")
            .file(OsStr::from_bytes(b"caf\xe9"), "latin")
            .file("replaced", REMOVED)
            .file("removed", REMOVED)
            .file("first", "shared")
            .link(EntryType::Link, "second", "first")
            .link(EntryType::Link, "third", "first")
            .link(EntryType::Symlink, "lib", "/usr/lib");
        let changes = Layer::new()
            .names(".wh.gone .wh.removed .wh.first .wh.never-there")
            .names("opaque/ opaque/early opaque/sub/ opaque/sub/new opaque/.wh..wh..opq opaque/late")
            .names("was-folder was-file/ was-file/a own .wh.own lib/through-link")
            .member("tmp", header(EntryType::Directory, 0o1777, 0), "")
            .file("replaced", &"new ".repeat(3000))
            .link(EntryType::Link, "fourth", "second");
        let shop = Self::new();
        shop.image("v1", [base, changes]);
        shop.sh(
            "umoci config --image oci:v1 --config.env A=b=c --config.workingdir /srv/app --config.user 7:8 \
                 --config.entrypoint /bin/app --config.cmd one --config.cmd two",
        );
        shop
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A script that runs here and must succeed. Returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut command = Command::new("sh");
        command.env_clear().env("PATH", "/usr/bin:/usr/sbin").current_dir(self.0.path());
        command.envs(["HOME", "XDG_RUNTIME_DIR"].map(|name| (name, self.0.path())));
        let output = command.args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn copy(&self, arguments: &str) {
        self.sh(&format!("skopeo --insecure-policy copy --dest-tls-verify=false {arguments}"));
    }

    pub fn image(&self, tag: &str, layers: impl IntoIterator<Item = Layer>) {
        self.sh(&format!("umoci new --image oci:{tag}"));
        for layer in layers {
            fs::write(self.path("layer.tar"), layer.bytes()).unwrap();
            self.sh(&format!("umoci raw add-layer --image oci:{tag} layer.tar"));
        }
    }

    pub fn json(&self, path: impl AsRef<Path>) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join(path)).unwrap()).unwrap()
    }

    /// The index's descriptor for a tag, without its annotations.
    pub fn tagged(&self, tag: &str) -> Value {
        let mut index = self.json("oci/index.json");
        let mut entries = index["manifests"].as_array_mut().unwrap().iter_mut();
        let entry =
            entries.find(|entry| entry["annotations"]["org.opencontainers.image.ref.name"] == tag).unwrap();
        entry.as_object_mut().unwrap().remove("annotations");
        entry.take()
    }

    pub fn tag(&self, tag: &str, mut descriptor: Value) {
        let mut index = self.json("oci/index.json");
        descriptor["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        index["manifests"].as_array_mut().unwrap().push(descriptor);
        fs::write(self.path("oci/index.json"), index.to_string()).unwrap();
    }

    pub fn blob_path(&self, descriptor: &Value) -> PathBuf {
        self.path("oci/blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn document(&self, descriptor: &Value) -> Value {
        self.json(self.blob_path(descriptor))
    }

    /// Adds a blob to the layout, and returns its descriptor. `kind` is the middle of its media type.
    pub fn add_document(&self, kind: &str, document: &Value) -> Value {
        let text = document.to_string();
        let hex = hex::encode(Sha256::digest(&text));
        let media_type = format!("application/vnd.oci.image.{kind}.v1+json");
        let descriptor =
            json!({ "mediaType": media_type, "digest": format!("sha256:{hex}"), "size": text.len() });
        fs::write(self.blob_path(&descriptor), text).unwrap();
        descriptor
    }

    /// Imports a path in this folder.
    #[track_caller]
    pub fn import(&self, source: &str) -> Imported {
        self.accept(self.path(source))
    }

    /// Imports something that `fsck.erofs` must accept.
    #[track_caller]
    pub fn accept(&self, source: impl AsRef<OsStr>) -> Imported {
        let imported = import(source.as_ref(), &Blobs::new(self.path("blobs")), &|_| {}).unwrap();
        self.sh(&format!("fsck.erofs blobs/{}", imported.image.digest));
        assert_eq!(self.sh("find blobs -name '.*'"), "");
        imported
    }

    #[track_caller]
    pub fn listing(&self, source: &str) -> Listing {
        listing::of_image(&self.import(source).image.path)
    }

    /// Expects an error that contains `cause` and is safe to print, and no file to be left.
    #[track_caller]
    pub fn refuses(&self, source: impl AsRef<OsStr>, cause: &str) {
        let blobs = Blobs::new(self.path("refused"));
        let message = import(source.as_ref(), &blobs, &|_| {}).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains(char::is_control), "{message:?}");
        assert_eq!(fs::read_dir(blobs.folder()).into_iter().flatten().count(), 0);
    }
}
