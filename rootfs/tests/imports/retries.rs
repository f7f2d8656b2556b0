//! Registries that throttle, cut downloads short, or have mirrors.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use thawbox_rootfs::Login;
use thawbox_store::Blobs;

use crate::fixtures::Workshop;
use crate::servers::{Mock, Registry, assert_says, is_puller, pull_with, redirect, reply};

/// The digest and the bytes of each layer of `v1`.
fn layers(shop: &Workshop) -> Vec<(String, Vec<u8>)> {
    let manifest = shop.document(&shop.tagged("v1"));
    let read = |layer: &serde_json::Value| {
        (layer["digest"].as_str().unwrap().into(), fs::read(shop.blob_path(layer)).unwrap())
    };
    manifest["layers"].as_array().unwrap().iter().map(read).collect()
}

#[track_caller]
fn assert_pulls(shop: &Workshop, front: &Mock) {
    assert_eq!(
        shop.accept(format!("{}/team/app", front.address)).image.digest,
        shop.import("oci").image.digest
    );
}

#[test]
fn every_request_is_tried_again_and_no_sooner_than_the_registry_asks() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let behind = registry.address.clone();
    let mut attempts = BTreeMap::<String, Vec<Instant>>::new();
    let front = Mock::start(move |request| {
        let times = attempts.entry(request.target.clone()).or_default();
        times.push(Instant::now());
        match times[..] {
            [_] => reply("429 Slow\nRetry-After: 1", ""),
            [first, second] if second - first < Duration::from_secs(1) => reply("403 Too soon", ""),
            [_, _] => reply("503 Busy", ""),
            [_, _, _] => Vec::new(),
            _ => redirect(&behind, request),
        }
    });
    assert_pulls(&shop, &front);

    let exhausted = Mock::start(|_| reply("429 Slow\nRetry-After: 21600", ""));
    shop.refuses(format!("{}/team/app", exhausted.address), "its limit on pulls is reached");
    assert_eq!(exhausted.requests().iter().filter(|request| request.target.contains("manifests")).count(), 1);
}

#[test]
fn a_cancelled_pull_stops_in_its_layers_and_leaves_nothing() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let behind = registry.address.clone();
    let front = Mock::start(move |request| redirect(&behind, request));
    let (digest, _) = layers(&shop).remove(0);
    let is_cancelled = || front.requests().iter().any(|request| request.target.ends_with(&digest));
    let blobs = Blobs::new(shop.path("cancelled"));
    let reference = format!("{}/team/app", front.address);
    let pulled =
        thawbox_rootfs::pull(&reference, &Login::Anonymous, u64::MAX, &is_cancelled, &blobs, &|_| {});
    assert_says(&pulled.unwrap_err().to_string(), "the pull was cancelled");
    assert_eq!(fs::read_dir(blobs.folder()).unwrap().count(), 0);
}

#[test]
fn a_layer_that_is_cut_goes_on_from_there_even_if_the_registry_knows_no_ranges() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    for knows_ranges in [true, false] {
        let (digest, bytes) = layers(&shop).remove(0);
        let expected = format!("bytes={}-", bytes.len() - 50);
        let behind = registry.address.clone();
        let front = Mock::start(move |request| {
            let whole = reply("200 OK", &bytes);
            match (request.target.ends_with(&digest), request.range.is_empty()) {
                (true, true) => whole[..whole.len() - 50].to_vec(),
                (true, false) if !knows_ranges => whole,
                _ => redirect(&behind, request),
            }
        });
        assert_pulls(&shop, &front);
        let ranges =
            front.requests().into_iter().map(|request| request.range).filter(|range| !range.is_empty());
        assert_eq!(Vec::from_iter(ranges), [expected]);
    }
}

#[test]
fn layers_are_fetched_side_by_side() {
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let behind = registry.address.clone();
    let layers = layers(&shop);
    let all_asked = Barrier::new(layers.len());
    let front = Mock::concurrent(move |request| {
        if layers.iter().any(|(digest, _)| request.target.ends_with(digest)) {
            all_asked.wait();
        }
        redirect(&behind, request)
    });
    assert_pulls(&shop, &front);
    assert_eq!(front.requests().iter().filter(|request| request.target.contains("/blobs/")).count(), 3);
}

#[test]
fn a_mirror_is_tried_first_and_the_registry_after_it() {
    if is_puller() {
        return;
    }
    let shop = Workshop::with_sample();
    let registry = Registry::start(&shop);
    let empty = Mock::start(|_| reply("404 No", ""));
    let pull = |from: &str, mirror: &str| {
        pull_with(&shop, from, &[("THAWBOX_REGISTRY_MIRRORS", &format!("{from}={mirror}"))])
    };
    assert_says(&pull(&empty.address, &registry.address), "pulled");
    assert!(empty.requests().is_empty());

    let output = pull(&registry.address, &format!("{}/cache", empty.address));
    assert_says(&output, "the mirror has failed");
    assert_says(&output, "pulled");
    assert_eq!(empty.requests().last().unwrap().target, "/v2/cache/team/app/manifests/latest");
}
