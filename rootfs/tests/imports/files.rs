//! Images from layouts, archives and folders.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use serde_json::json;
use tar::EntryType::Symlink;
use thawbox_rootfs::ImageConfig;

use crate::fixtures::{Layer, REMOVED, Workshop};
use crate::listing::{self, Listing};

fn names(listing: &Listing) -> String {
    listing.keys().skip(1).map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_tree_is_the_one_that_umoci_unpacks() {
    let shop = Workshop::with_sample();
    let imported = shop.import("oci");
    let mut ours = listing::of_image(&imported.image.path);
    assert_eq!(ours[Path::new("setuid")].owner, (1234, 70000));
    assert_eq!(ours[Path::new("noted")].xattrs["user.note"], b"a\n\0b");

    let is_root = rustix::process::geteuid().is_root();
    shop.sh(&format!("umoci unpack --rootless={} --image oci:v1 bundle", !is_root));
    let theirs = listing::of_folder(&shop.path("bundle/rootfs"));
    assert_eq!(names(&ours), names(&theirs));
    for (path, expected) in &theirs {
        let item = ours.get_mut(path).unwrap();
        if !is_root {
            item.owner = expected.owner;
        }
        assert_eq!(item, expected, "{path:?}");
    }

    let bytes = fs::read(&imported.image.path).unwrap();
    assert!(!bytes.windows(REMOVED.len()).any(|window| window == REMOVED.as_bytes()));
    let settings = ImageConfig {
        start: None,
        env: vec!["A=b=c".into()],
        workdir: Some("/srv/app".into()),
        user: Some("7:8".into()),
        entrypoint: vec!["/bin/app".into()],
        cmd: vec!["one".into(), "two".into()],
    };
    assert_eq!(imported.settings, settings);
}

#[test]
fn every_packaging_gives_the_same_image() {
    let shop = Workshop::with_sample();
    let expected = shop.import("oci:v1");
    shop.copy("oci:oci:v1 oci-archive:oci.tar:v1");
    shop.copy("--dest-compress-format zstd oci:oci:v1 oci:zstd:v1");
    shop.copy("oci:oci:v1 docker-archive:saved.tar:example/app:v1");
    shop.sh("gzip -k saved.tar; zstd -q oci.tar");
    shop.sh("mkdir old; tar -C old -xf saved.tar");
    shop.copy("--dest-compress --dest-compress-format zstd:chunked docker-archive:saved.tar oci:chunked:v1");

    // Docker lists a folder for each layer, in which `layer.tar` may be a link.
    let mut saved = shop.json("old/manifest.json");
    for layer in saved[0]["Layers"].as_array_mut().unwrap() {
        let file = layer.as_str().unwrap();
        shop.sh(&format!("mkdir old/{file}.d; ln -s ../{file} old/{file}.d/layer.tar"));
        *layer = json!(format!("{file}.d/layer.tar"));
    }
    shop.sh(&format!("rm old/manifest.json; echo '{saved}' >old/manifest.json; tar -C old -cf old.tar ."));
    // Since version 25, it adds an OCI layout.
    shop.sh("cp -r oci/. old; tar -C old -cf new.tar .");

    let sources = "oci.tar oci.tar.zst:v1 zstd chunked \
                   saved.tar saved.tar.gz:example/app:v1 saved.tar:v1 old.tar new.tar";
    for source in sources.split(' ') {
        let imported = shop.import(source);
        assert_eq!(
            (imported.image.digest, &imported.settings),
            (expected.image.digest, &expected.settings),
            "{source}"
        );
    }
}

#[test]
fn a_tag_chooses_among_several_images() {
    let shop = Workshop::new();
    for tag in ["one", "two"] {
        shop.image(tag, [Layer::new().names(tag)]);
    }
    assert_eq!(names(&shop.listing("oci:two")), "two");
    assert_eq!(
        names(&shop.listing(&format!("oci:{}", shop.tagged("one")["digest"].as_str().unwrap()))),
        "one"
    );
    shop.refuses(shop.path("oci"), "choose one with PATH:TAG, from one, two");
    shop.refuses(shop.path("oci:three"), "no image tagged \"three\"; it has one, two");
    shop.refuses(shop.path("layer.tar:one"), "it has none");
}

#[test]
fn whiteouts_reach_only_what_lower_layers_hold_at_their_path() {
    let shop = Workshop::new();
    let lower = Layer::new().names("a/x b/x c/x d/old e/x").link(Symlink, "link", "e");
    let upper =
        Layer::new().link(Symlink, "a", "b").names("a/.wh.x c c/.wh.x d/new .wh.d link/.wh.x none/.wh.x");
    shop.image("v1", [lower, upper.names("b/.wh. b/.wh.. b/.wh...")]);
    assert_eq!(names(&shop.listing("oci")), "a b b/x c d d/new e link");
}

#[test]
fn the_working_folder_is_made_and_a_layer_needs_no_end_marker() {
    let shop = Workshop::new();
    shop.image("v1", []);
    assert_eq!(shop.import("oci").settings, ImageConfig::default());
    fs::write(shop.path("open.tar"), &Layer::new().file("file", "data").bytes()[..516]).unwrap();
    shop.sh(
        "umoci raw add-layer --image oci:v1 open.tar; umoci config --image oci:v1 --config.workingdir /a/b",
    );
    assert_eq!(names(&shop.listing("oci")), "a a/b file");
}

#[test]
fn a_folder_and_plain_archives_of_it_come_out_as_they_are() {
    let shop = Workshop::new();
    shop.sh("mkdir -p tree/sub; cd tree; echo a >sub/file; ln sub/file hard; ln -s /etc soft; mkfifo fifo
             echo '[{}]' >manifest.json; touch .wh.hard \"$(printf 'caf\\351')\"
             chmod 4711 hard; truncate -s 1M zeros");
    rustix::fs::setxattr(shop.path("tree/sub"), "user.note", b"kept", rustix::fs::XattrFlags::empty())
        .unwrap();
    shop.sh("tar -C tree --xattrs -cf plain.tar .
             for packer in gzip zstd; do
                 (head -c 999 plain.tar | $packer; tail -c +1000 plain.tar | $packer) >$packer
             done");
    let expected = listing::of_folder(&shop.path("tree"));
    // A socket's path must be short.
    let folder = fs::File::open(shop.path("tree")).unwrap();
    UnixListener::bind(format!("/proc/self/fd/{}/socket", folder.as_raw_fd())).unwrap();
    for source in ["tree", "plain.tar", "gzip", "zstd"] {
        assert!(shop.listing(source) == expected, "{source}");
    }
    assert!(!shop.listing(".").keys().any(|path| path.parent() == Some(Path::new("blobs"))));
}
