//! Files as the first release stored them. Later ones may write more keys, but must read and keep these.

use std::fs;

use serde_bytes::ByteBuf;
use serde_json::{Value, json};
use tempfile::TempDir;
use thawbox_snapshot::{Kind, Shape};
use thawbox_store::Digest;

use super::{ImageRecord, Images, Library, Record, Registry};
use crate::{Config, OnExpiry, Size};

const ID: &str = "0123456789ab";
const CREATED: &str = "2026-01-02T03:04:05.678Z";
const RECORD: &[u8] = include_bytes!("../../fixtures/record-1");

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
            stored.iter().for_each(|(key, value)| assert_kept(value, &written[key], key));
        }
        (Value::Array(stored), Value::Array(written)) if stored.len() == written.len() => {
            stored.iter().zip(written).for_each(|(stored, written)| assert_kept(stored, written, key));
        }
        _ => assert_eq!(stored, written, "{key}"),
    }
}

#[test]
fn a_saved_snapshot_and_a_paused_sandbox() {
    let home = home_with("snapshots/saved", RECORD);
    let record = Library::new(home.path()).load("saved").unwrap();
    let Record { manifest, notes } = &record;
    assert_eq!(manifest.shape, Shape { cpus: 2, memory: 1 << 30, disk: 1 << 32 });
    assert_eq!((notes.created.as_str(), notes.size, notes.remove_after), (CREATED, 8192, Some(9)));
    assert_eq!((notes.s3_user.as_deref(), notes.s3_org.as_deref()), (Some("u42"), Some("o7")));
    assert_eq!(notes.network, (300, Some("key".into())));
    let Config { memory, on_expiry, .. } = notes.config;
    assert_eq!((memory, on_expiry), (Some(Size(1 << 30)), Some(OnExpiry::Pause)));

    let parts = |bytes: &[u8]| {
        let kind = Kind { name: "record", magic: *b"THAWSAVE", version: 1 };
        let (manifest, notes): (ByteBuf, String) = kind.unwrap(bytes, &"it").unwrap();
        (manifest, notes.parse::<Value>().unwrap())
    };
    let (stored, written) = (parts(RECORD), parts(&record.encode().unwrap()));
    assert_eq!(stored.0, written.0);
    assert_kept(&stored.1, &written.1, "notes");

    let home = home_with(&format!("sandboxes/{ID}/paused"), RECORD);
    assert_eq!(Registry::new(home.path()).peek(ID).unwrap().paused_record().unwrap(), Some(record));
}

#[test]
fn an_image() {
    let stored = include_bytes!("../../fixtures/image-1");
    let home = home_with("images/example.com+app:1", stored);
    let images = Images::new(home.path());
    let record = images.load("example.com/app:1").unwrap().unwrap();
    let ImageRecord { digest, notes } = &record;
    assert_eq!(*digest, Digest::of(b"image"));
    assert_eq!((notes.source.as_str(), notes.created.as_str()), ("app.tar", CREATED));
    assert_eq!((notes.settings.workdir.as_deref(), notes.settings.cmd[0].as_str()), (Some("/app"), "-i"));
    images.store("copy", &record).unwrap();
    assert_eq!(fs::read(home.path().join("images/copy")).unwrap(), stored);
}

#[test]
fn a_label() {
    let stored = include_bytes!("../../fixtures/label.json");
    let home = home_with(&format!("sandboxes/{ID}/label.json"), stored);
    let label = Registry::new(home.path()).peek(ID).unwrap().label();
    assert_eq!((label.name.as_deref(), label.tenant.as_deref()), (Some("work"), Some("acme")));
    assert_eq!((label.cpus, label.memory, label.disk), (2, 1 << 30, 1 << 32));
    assert_kept(&serde_json::from_slice(stored).unwrap(), &json!(label), "label");
}
