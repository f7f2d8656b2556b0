//! An OCI image from a stranger: its layers become a tree, and that becomes erofs.

mod erofs;
mod layer;

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use layer::Layer;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use thawbox_store::Blobs;
use thawbox_test_support::{Input, Scratch, assert_printable, confined, reached};

const MEDIA: &str = "application/vnd.oci.image";

/// Imports an OCI layout whose digests are all right, and reads the image back.
pub fn image_layers(data: &[u8]) {
    confined(&["layout/blobs/sha256/", "blobs/"], |scratch| {
        let mut input = Input::new(data);
        let layers: Vec<_> = (0..=input.below(3)).map(|_| Layer::new(&mut input)).collect();
        write_layout(&scratch, &layers, &mut input);
        let before = scratch.fingerprint("outside");
        let blobs = Blobs::new(scratch.path("blobs"));
        let imported = thawbox_rootfs::import(scratch.path("layout").as_os_str(), &blobs, &|_| {});
        assert_eq!(scratch.fingerprint("outside"), before);
        assert_eq!(fs::read_dir(blobs.folder()).unwrap().count(), usize::from(imported.is_ok()));
        match imported {
            Ok(imported) => check(&erofs::read(&imported.image.file), &layers),
            Err(error) => {
                assert_printable(&error);
                reached("refused image");
            }
        }
    });
}

fn check(tree: &erofs::Tree, layers: &[Layer]) {
    let members = || layers.iter().flat_map(|layer| &layer.members);
    for (path, node) in tree.iter().filter(|(_, node)| !node.is_folder()) {
        let name = path.rsplit(|byte| *byte == b'/').next().unwrap();
        assert!(!name.starts_with(b".wh."), "a whiteout is in the image");
        if node.is_file() && layers.iter().all(|layer| layer.is_intact) {
            assert!(members().any(|member| member.content == node.content), "a file has no member's data");
            reached("file in an image");
        }
        if node.links > 1 {
            reached("hard link in an image");
        }
    }
    // Nothing can have replaced it.
    let top = layers.last().filter(|layer| layer.is_intact).and_then(|layer| layer.members.last());
    if let Some((path, member)) = top.and_then(|member| Some((member.plain_file.as_ref()?, member))) {
        assert!(
            tree.get(path.as_bytes()).is_some_and(|node| node.is_file() && node.content == member.content)
        );
        reached("last file of an image");
    }
}

fn write_layout(scratch: &Scratch, layers: &[Layer], input: &mut Input) {
    let store = |kind: &str, content: &[u8]| {
        let digest = digest(content);
        scratch.write(&format!("layout/blobs/{}", digest.replace(':', "/")), content);
        json!({ "mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": content.len() })
    };
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(&layer.tar)).collect();
    let settings = json!({ "WorkingDir": input.one_in(8).then(|| layer::path(input)) });
    let config = json!({ "os": "linux", "architecture": "amd64", "config": settings, "rootfs": { "diff_ids": diff_ids } });
    let config = store("config.v1+json", config.to_string().as_bytes());
    let layers: Value = layers.iter().map(|layer| store("layer.v1.tar", &pack(&layer.tar, input))).collect();
    let manifest =
        store("manifest.v1+json", json!({ "config": config, "layers": layers }).to_string().as_bytes());
    scratch.write("layout/index.json", json!({ "manifests": [manifest] }).to_string());
    scratch.write("layout/oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
}

fn pack(tar: &[u8], input: &mut Input) -> Vec<u8> {
    let mut packed = match input.below(16) {
        14 => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(tar).and_then(|()| encoder.finish()).unwrap()
        }
        15 => compress_to_vec(tar, CompressionLevel::Fastest),
        _ => return tar.into(),
    };
    if input.any() {
        input.damage(&mut packed);
    }
    packed
}

fn digest(content: &[u8]) -> String {
    Sha256::digest(content).iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

#[test]
fn seeded() {
    let states = ["refused image", "file in an image", "hard link in an image", "last file of an image"];
    thawbox_test_support::check_seeds(image_layers, 800, &states);
}
