//! Sources that must not become images.

use std::fs;

use serde_json::{Value, json};
use tar::EntryType::Regular;

use crate::fixtures::{Layer, Workshop, header};

#[test]
fn a_layer_may_not_climb_out_of_its_root() {
    let shop = Workshop::new();
    for (tag, path) in [("file", "../\x1b[2Jescape"), ("whiteout", "a/../../.wh.escape")] {
        shop.image(tag, [Layer::new().pax("path", path.as_bytes()).file("file", "")]);
        shop.refuses(shop.path(&format!("oci:{tag}")), "climbs out of the root");
    }
}

#[test]
fn bombs_are_refused() {
    let shop = Workshop::new();
    shop.image("v1", [Layer::new().member("zeros", header(Regular, 0o644, 2 << 30), "")]);
    shop.sh("truncate -s 2G hole; tar --format=gnu --sparse -czf sparse.tgz hole");
    for source in ["oci", "sparse.tgz"] {
        shop.refuses(shop.path(source), "decompression bomb");
    }
    let deep = |top: u8| format!("{top}/{}file", "d/".repeat(450_000));
    let folders =
        (0..5).fold(Layer::new(), |layer, top| layer.pax("path", deep(top).as_bytes()).file("file", ""));
    fs::write(shop.path("folders"), folders.bytes()).unwrap();
    shop.refuses(shop.path("folders"), "limit of 2000000 entries");
    // A zstd frame that asks for a window of 1 TiB.
    fs::write(shop.path("window"), [0x28, 0xb5, 0x2f, 0xfd, 0, 30 << 3, 1, 0, 0]).unwrap();
    shop.refuses(shop.path("window"), "window_size");
}

#[test]
fn changed_and_cut_blobs_are_noticed() {
    let shop = Workshop::with_sample();
    let top = shop.tagged("v1");
    let manifest = shop.document(&top);
    let parts = [
        (&top, "the manifest"),
        (&manifest["config"], "the image's configuration"),
        (&manifest["layers"][1], "layer 2 of 2"),
    ];
    for (descriptor, what) in parts {
        let path = shop.blob_path(descriptor);
        let whole = fs::read(&path).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() / 2] ^= 1;
        let cut = if what.starts_with("layer") { "was cut short after 100 of" } else { "is damaged" };
        for (bytes, cause) in [
            (&changed[..], "is damaged: its digest is"),
            (&whole[..100], cut),
            (&whole.repeat(2), "is damaged"),
        ] {
            fs::write(&path, bytes).unwrap();
            shop.refuses(shop.path("oci"), &format!("{what} {cause}"));
        }
        fs::remove_file(&path).unwrap();
        shop.refuses(shop.path("oci"), "lacks the file blobs/sha256/");
        fs::write(&path, whole).unwrap();
    }
    shop.copy("oci:oci:v1 docker-archive:saved.tar");
    shop.sh("sed s/shared/stolen/ saved.tar >layer; sed s/b=c/b=d/ saved.tar >settings");
    shop.refuses(shop.path("layer"), "the content of layer 1 of 2 is damaged");
    shop.refuses(shop.path("settings"), "configuration is damaged");
}

#[test]
fn documents_that_do_not_describe_a_usable_image_are_refused() {
    let shop = Workshop::with_sample();
    let zeros = json!(format!("sha256:{}", "0".repeat(64)));
    let cases: [(&str, Value, &str); 8] = [
        ("/config/architecture", json!("arm64\x1b"), "run linux/amd64, and it offers linux/arm64\\u{1b}"),
        ("/config/os", json!("windows"), "it offers windows/amd64"),
        ("/config/rootfs/diff_ids/1", zeros, "the content of layer 2 of 2 is damaged"),
        ("/config/rootfs/diff_ids", json!(null), "it has 2 layers, and its configuration lists 0"),
        ("/config/config/WorkingDir", json!("/noted"), "not a folder"),
        ("/manifest/layers/0/digest", json!("sha256:../../\n"), "not a sha256 or sha512 digest"),
        ("/manifest/layers/0/mediaType", json!("text/plain"), "it holds text/plain"),
        ("/manifest/layers/0/size", json!(u64::MAX), "limit of 64 GiB"),
    ];
    for (tag, (place, value, cause)) in cases.into_iter().enumerate() {
        let manifest = shop.document(&shop.tagged("v1"));
        let mut both = json!({ "config": shop.document(&manifest["config"]), "manifest": manifest });
        *both.pointer_mut(place).unwrap() = value;
        both["manifest"]["config"] = shop.add_document("config", &both["config"]);
        shop.tag(&tag.to_string(), shop.add_document("manifest", &both["manifest"]));
        shop.refuses(shop.path(&format!("oci:{tag}")), cause);
    }
}

#[test]
fn files_that_are_not_whole_archives_are_refused() {
    let shop = Workshop::new();
    shop.sh(
        "seq 9999 >text; tar -czf whole text; head -c -4 whole >gzip; tar -c text | zstd | head -c -4 >zstd
             printf '\\033[2J%01024d' 0 | tr 0 x >junk; printf '\\3757zXZ\\0' >xz; touch empty",
    );
    for name in ["gzip", "zstd", "junk", "empty"] {
        shop.refuses(shop.path(name), "cannot read the tar archive");
    }
    shop.refuses(shop.path("xz"), "xz compression is not supported");
    shop.refuses(shop.path("missing"), "no such file or folder");
    // Without its ending, this would be a reference.
    shop.refuses("127.0.0.1:0/missing.tar", "no such file or folder");
}
