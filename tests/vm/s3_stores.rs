//! Stores that ignore conditions, hold damaged objects, or keep the parts of pushes that were killed.

use std::collections::BTreeSet;
use std::fs;
use std::sync::mpsc;

use serde_json::json;
use thawbox_snapshot::{Manifest, VmSize};

use crate::harness::s3::BUCKET;
use crate::harness::store::RECORD;
use crate::harness::{Call, Fault, Host, MIB, Minio, SMALL, assert_same, noise};

const BLOBS: &str = "saved/.thawbox-snapshots/blobs";

/// Saves a snapshot that is only an image, which is all that a push needs. Returns the image's key.
fn save_image(host: &Host, name: &str, image: &[u8]) -> String {
    let digest = blake3::hash(image);
    let manifest = Manifest {
        size: VmSize { cpus: 1, memory: 64 * MIB, disk: 128 * MIB },
        image: serde_json::from_value(json!(digest.as_bytes())).unwrap(),
        memory: Vec::new(),
        disk: Vec::new(),
        vm_state: Vec::new(),
        agent_version: 1,
        working_sets: Vec::new(),
    };
    let notes = json!({ "created": "", "image": name, "size": 0, "config": {}, "commands": [] });
    host.write(&format!("home/blobs/{digest}"), image);
    host.write(&format!("home/snapshots/{name}"), RECORD.wrap(&(manifest.encode(), notes.to_string())));
    format!("{BLOBS}/{digest}")
}

/// A push from the machine that has the cache folder `machine`.
fn push(host: &Host, minio: &Minio, name: &str, machine: &str) -> Call {
    host.call(&format!("snapshot push {name} s3://{BUCKET}/saved/{name} {}", minio.endpoint()))
        .env("XDG_CACHE_HOME", host.path(machine))
}

fn replace_answer(answer: &mut Vec<u8>, body: &str) {
    let head = "HTTP/1.1 200 OK\r\nconnection: close\r\netag: \"0\"\r\ncontent-length";
    *answer = format!("{head}: {}\r\n\r\n{body}", body.len()).into();
}

#[test]
fn a_push_replaces_a_damaged_object_and_reads_a_sound_one_back_only_once() {
    let host = Host::new();
    let minio = Minio::start(&host);
    for (name, size) in [("small", MIB), ("large", 9 * MIB)] {
        let image = noise(name, size);
        let key = save_image(&host, name, &image);
        push(&host, &minio, name, "here").succeeds();
        let mut damaged = image.clone();
        *damaged.last_mut().unwrap() ^= 1;
        minio.put(&key, damaged);
        push(&host, &minio, name, "here").exits(0).says("uploaded 1 of");
        assert_same(&minio.get(&key).unwrap(), &image);
    }
    for (machine, reads) in [("here", 0), ("there", 2), ("there", 0)] {
        minio.proxy.take();
        push(&host, &minio, "large", machine).exits(0).says("uploaded 0 of");
        assert_eq!(minio.proxy.take_lines(&format!("GET /{BUCKET}/{BLOBS}")).len(), reads, "{machine}");
    }
}

#[test]
fn a_push_aborts_the_upload_of_a_killed_one_and_spares_that_of_a_running_one() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let key = save_image(&host, "large", &noise("large", 9 * MIB));
    save_image(&host, "small", b"small");
    let (arrive, arrivals) = mpsc::channel();
    minio.proxy.inject(move |line| match line {
        // The policy of an operator who allows only what a push cannot do without.
        _ if line.starts_with("GET") && line.ends_with("uploads=") => Fault::Refuse(403, "AccessDenied"),
        _ if line.contains("partNumber") => {
            let _ = arrive.send(());
            Fault::Drop
        }
        _ => Fault::None,
    });
    let running = push(&host, &minio, "large", "here").start();
    arrivals.recv().unwrap();
    running.process().signal(rustix::process::Signal::STOP);
    for machine in ["here", "there"] {
        push(&host, &minio, "small", machine).succeeds();
    }
    assert_eq!(minio.uploads(), [key]);

    drop(running);
    push(&host, &minio, "small", "here").succeeds();
    assert_eq!(minio.uploads(), [] as [String; 0]);
    assert_eq!(fs::read_dir(host.path("here/thawbox/uploads")).unwrap().count(), 0);
}

#[test]
fn a_push_aborts_another_hosts_upload_only_if_that_has_long_been_idle() {
    const OLD: &str = "2001-01-01T00:00:00.000Z";
    const RECENT: &str = "2999-01-01T00:00:00.000Z";
    fn uploads(answer: &mut Vec<u8>) {
        let upload = |(id, time)| {
            format!(
                "<Upload><Key>{BLOBS}/a</Key><UploadId>{id}</UploadId><Initiated>{time}</Initiated></Upload>"
            )
        };
        let uploads = [("young", RECENT), ("slow", OLD), ("idle", OLD)].map(upload).concat();
        replace_answer(
            answer,
            &format!("<ListMultipartUploadsResult>{uploads}</ListMultipartUploadsResult>"),
        );
    }
    fn part(answer: &mut Vec<u8>, number: u32, time: &str) {
        let part =
            format!("<Part><PartNumber>{number}</PartNumber><LastModified>{time}</LastModified></Part>");
        let is_truncated = format!("<IsTruncated>{}</IsTruncated>", number == 1);
        replace_answer(answer, &format!("<ListPartsResult>{is_truncated}{part}</ListPartsResult>"));
    }

    let host = Host::new();
    let minio = Minio::start(&host);
    save_image(&host, "small", b"small");
    minio.proxy.inject(|line| match line {
        _ if line.ends_with("uploads=") => Fault::Rewrite(uploads),
        _ if line.contains("marker=0") => Fault::Rewrite(|answer| part(answer, 1, OLD)),
        _ if line.ends_with("marker=1&uploadId=slow") => Fault::Rewrite(|answer| part(answer, 2, RECENT)),
        _ if line.contains("marker=1") => Fault::Rewrite(|answer| part(answer, 2, OLD)),
        _ => Fault::None,
    });
    push(&host, &minio, "small", "here").succeeds();
    assert_eq!(minio.proxy.take_lines("DELETE"), [format!("DELETE /{BUCKET}/{BLOBS}/a?uploadId=idle")]);
}

#[test]
fn a_store_is_probed_once_and_one_that_ignores_conditions_is_only_read() {
    let host = Host::new();
    let minio = Minio::start(&host);
    minio.put("users/u/old", "old\n");
    let run = |script| host.call(&format!("run {SMALL} {}", minio.user("u"))).sh(script).exits(0);
    assert_eq!(run("cd /private; echo new | tee one two; ls -A; rm one two").text(), "new\nold\none\ntwo\n");
    let probes = minio.proxy.take_lines(&format!("PUT /{BUCKET}/users/u/.thawbox-probe-"));
    assert_eq!(BTreeSet::from_iter(probes).len(), 1);

    minio.proxy.inject(|_| {
        Fault::Rewrite(|answer| {
            if answer.starts_with(b"HTTP/1.1 412") {
                replace_answer(answer, "");
            }
        })
    });
    let outcome = run("cd /private; ! rm old && ! mv old moved && ! mkdir new && cat old");
    outcome.says("Read-only file system").says("does not honour If-None-Match");
    assert_eq!((outcome.text(), minio.keys("users/")), ("old\n".into(), vec!["users/u/old".into()]));
}
