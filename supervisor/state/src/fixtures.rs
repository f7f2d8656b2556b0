//! Files as releases have stored them. Later ones may write more keys, but must read and keep these.

use std::fs;

use serde_bytes::ByteBuf;
use serde_json::{Value, json};
use tempfile::TempDir;
use thawbox_api::config::{Config, OnExpiry, Size};
use thawbox_snapshot::{Envelope, VmSize};
use thawbox_store::Digest;
use thawbox_vmm_client::Origin;

use crate::{Home, ImageRecord, ImageStore, SandboxDir, SnapshotMeta, SnapshotRecord, SnapshotStore};

const ID: &str = "0123456789ab";
const CREATED: &str = "2026-01-02T03:04:05.678Z";
const RECORD: &[u8] = include_bytes!("../fixtures/record-1");

fn home_with(path: &str, content: &[u8]) -> TempDir {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
    home
}

#[track_caller]
fn assert_kept(stored: &Value, written: &Value, key: &str) {
    match (stored, written) {
        (Value::Object(stored), _) => {
            for (key, value) in stored {
                assert_kept(value, &written[key], key);
            }
        }
        (Value::Array(stored), Value::Array(written)) if stored.len() == written.len() => {
            for (stored, written) in stored.iter().zip(written) {
                assert_kept(stored, written, key);
            }
        }
        _ => assert_eq!(stored, written, "{key}"),
    }
}

#[test]
fn the_origin_of_a_pause() {
    let meta = json!({ "created": CREATED, "image": "default", "size": 0, "config": {}, "commands": [], "origin": { "memory": 2, "disk": 3 } });
    let read: SnapshotMeta = serde_json::from_value(meta.clone()).unwrap();
    assert_eq!(read.origin, Some(Origin { memory: 2, disk: 3 }));
    assert_kept(&meta, &json!(read), "meta");
    assert_eq!(read.for_snapshot().origin, None);
}

#[test]
fn a_saved_snapshot_and_a_paused_sandbox() {
    let home = home_with("snapshots/saved", RECORD);
    let record = SnapshotStore::new(&Home::new(home.path())).load("saved").unwrap();
    let SnapshotRecord { manifest, meta } = &record;
    assert_eq!(manifest.size, VmSize { cpus: 2, memory: 1 << 30, disk: 1 << 32 });
    assert_eq!((meta.created.as_str(), meta.size, meta.remove_after), (CREATED, 8192, Some(9)));
    assert_eq!((meta.s3_user.as_deref(), meta.s3_org.as_deref()), (Some("u42"), Some("o7")));
    assert_eq!(meta.network, (300, Some("key".into())));
    let Config { memory, on_expiry, .. } = meta.config;
    assert_eq!((memory, on_expiry), (Some(Size(1 << 30)), Some(OnExpiry::Pause)));

    let parts = |bytes: &[u8]| {
        let kind = Envelope { name: "record", magic: *b"THAWSAVE", version: 1 };
        let (manifest, meta): (ByteBuf, String) = kind.unwrap(bytes, &"it").unwrap();
        (manifest, meta.parse::<Value>().unwrap())
    };
    let stored = parts(RECORD);
    let written = parts(&record.encode().unwrap());
    assert_eq!(stored.0, written.0);
    assert_kept(&stored.1, &written.1, "meta");
    assert!(!written.1["config"].to_string().contains("null"), "{}", written.1);

    let home = home_with(&format!("sandboxes/{ID}/paused"), RECORD);
    assert_eq!(SandboxDir::new(&Home::new(home.path()), ID).paused_record().unwrap(), Some(record));
}

#[test]
fn an_image() {
    let stored = include_bytes!("../fixtures/image-1");
    let home = home_with("images/example.com+app:1", stored);
    let images = ImageStore::new(&Home::new(home.path()));
    let record = images.load("example.com/app:1").unwrap().unwrap();
    let ImageRecord { digest, meta } = &record;
    assert_eq!(*digest, Digest::of(b"image"));
    assert_eq!((meta.source.as_str(), meta.created.as_str()), ("app.tar", CREATED));
    assert_eq!((meta.settings.workdir.as_deref(), meta.settings.cmd[0].as_str()), (Some("/app"), "-i"));
    images.store("copy", &record).unwrap();
    assert_eq!(fs::read(home.path().join("images/copy")).unwrap(), stored);
}

#[test]
fn a_label() {
    let stored = include_bytes!("../fixtures/label.json");
    let home = home_with(&format!("sandboxes/{ID}/label.json"), stored);
    let label = SandboxDir::new(&Home::new(home.path()), ID).meta();
    assert_eq!((label.name.as_deref(), label.tenant.as_deref()), (Some("work"), Some("acme")));
    assert_eq!((label.cpus, label.memory, label.disk), (2, 1 << 30, 1 << 32));
    assert_kept(&serde_json::from_slice(stored).unwrap(), &json!(label), "label");
}

#[test]
fn a_rollback_and_the_cause_of_a_pause() {
    let stored = include_bytes!("../fixtures/rollback.json");
    let home = home_with(&format!("sandboxes/{ID}/rollback.json"), stored);
    let rollback = SandboxDir::new(&Home::new(home.path()), ID).rollback().unwrap();
    assert_eq!((rollback.paused_at.as_str(), rollback.reason.as_str()), (CREATED, "its supervisor died"));
    assert_kept(&serde_json::from_slice(stored).unwrap(), &json!(rollback), "rollback");

    let stored = json!({ "cause": "server_shutdown", "lease_left_ms": 5, "replaces_removal": false });
    let pause: crate::PauseMeta = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!((pause.cause, json!(pause)), (thawbox_api::Cause::ServerShutdown, stored));
}
