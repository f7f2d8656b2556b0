//! Pulls that need no credentials.

use std::fs;

use serde_json::json;

use crate::fixtures::{Layer, Workshop};
use crate::servers::{Mock, Registry, assert_says, is_puller, pull_with, redirect, reply};

#[test]
fn tags_digests_and_both_manifest_formats_give_the_image_of_the_layout() {
    let shop = Workshop::with_sample();
    let expected = shop.import("oci");
    let registry = Registry::start(&shop);
    let app = format!("{}/team/app", registry.address);
    shop.copy(&format!("--format v2s2 oci:oci:v1 docker://{app}:docker"));
    for version in ["", ":docker", &format!(":ignored@{}", shop.tagged("v1")["digest"].as_str().unwrap())] {
        let pulled = shop.accept(format!("{app}{version}"));
        assert_eq!((pulled.image.digest, &pulled.settings), (expected.image.digest, &expected.settings));
    }
    shop.refuses(format!("{app}:missing"), "answered 404 (manifest unknown)");
    shop.refuses("127.0.0.1:0/team/app", "cannot reach 127.0.0.1:0");
}

#[test]
fn an_index_yields_the_image_for_this_platform() {
    let shop = Workshop::with_sample();
    shop.image("other", [Layer::new().names("other")]);
    let entry = |tag, architecture, variant| {
        let mut entry = shop.tagged(tag);
        entry["platform"] = json!({ "os": "linux", "architecture": architecture, "variant": variant });
        entry
    };
    let mut attestation = entry("other", "amd64", "");
    attestation["annotations"] = json!({ "vnd.docker.reference.type": "attestation-manifest" });
    let entries =
        [entry("other", "arm64", "v8"), attestation, entry("other", "amd64", "v3"), entry("v1", "amd64", "")];
    let registry = Registry::start(&shop);
    let app = format!("{}/team/app", registry.address);
    for (tag, entries) in [("all", &entries[..]), ("arm", &entries[..2])] {
        shop.tag(tag, shop.add_document("index", &json!({ "schemaVersion": 2, "manifests": entries })));
        shop.copy(&format!("--all oci:oci:{tag} docker://{app}:{tag}"));
    }
    let expected = shop.import("oci:v1").image.digest;
    assert_eq!(
        [shop.accept(format!("{app}:all")).image.digest, shop.import("oci:all").image.digest],
        [expected; 2]
    );
    shop.refuses(format!("{app}:arm"), "it offers linux/arm64/v8");
}

#[test]
fn a_registry_that_misbehaves_gets_a_clear_error() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let top = shop.tagged("v1");
    let layer = shop.document(&top)["layers"][1].take();
    let whole = reply("200 OK", fs::read(shop.blob_path(&layer)).unwrap());
    let layer = layer["digest"].as_str().unwrap();
    let top = top["digest"].as_str().unwrap();
    let cases = [
        (layer, whole[..whole.len() - 50].to_vec(), "layer 2 of 2 was cut short"),
        (layer, reply("500 Oops", r#"{"errors":[{"message":"\u001b[2J"}]}"#), "500 (\\u{1b}[2J)"),
        (layer, reply("302 Again\nLocation: ?again", ""), "redirects more than 10 times"),
        (top, reply("200 OK", "{}"), "the manifest is damaged"),
        (top, reply("200 OK", vec![b' '; 9 << 20]), "larger than the limit of 8 MiB"),
    ];
    for (digest, answer, cause) in cases {
        let digest = digest.to_owned();
        let behind = registry.address.clone();
        let front = Mock::start(move |request| {
            if request.target.contains(&digest) { answer.clone() } else { redirect(&behind, request) }
        });
        shop.refuses(format!("{}/team/app@{top}", front.address), cause);
    }
}

#[test]
fn tls_needs_a_trusted_certificate_and_loopback_takes_no_proxy() {
    if is_puller() {
        return;
    }
    let shop = Workshop::with_sample();
    shop.sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key \
             -out cert -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let registry =
        Registry::with_tls(&shop, json!({ "certificate": shop.path("cert"), "key": shop.path("key") }));
    assert_says(&pull_with(&shop, &registry.address, &[]), "certificate");

    let proxy = Mock::start(|_| reply("502 No", ""));
    let url = format!("http://{}", proxy.address);
    let output = pull_with(&shop, &registry.address, &[("SSL_CERT_FILE", "cert"), ("HTTPS_PROXY", &url)]);
    assert_says(&output, "layer 2 of 2");
    assert_says(&output, "pulled");
    assert!(proxy.requests().is_empty());
}
