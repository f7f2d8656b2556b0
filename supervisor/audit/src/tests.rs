use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use serde_json::json;
use tempfile::TempDir;

use super::*;

const ID: &str = "0123456789ab";

fn logs() -> (TempDir, Logs) {
    let folder = tempfile::tempdir().unwrap();
    let logs = Logs::new(folder.path().into());
    (folder, logs)
}

fn file(folder: &TempDir, id: &str) -> std::path::PathBuf {
    folder.path().join(format!("{id}.jsonl"))
}

#[test]
fn the_fixture_of_the_first_format_is_listed_and_verifies() {
    let (folder, logs) = logs();
    let stored = include_str!("../fixtures/log-1.jsonl");
    fs::write(file(&folder, ID), stored).unwrap();
    let Verified { head, last_event, is_torn } = logs.read(ID).unwrap().verify(None).unwrap();
    assert_eq!((FORMAT, head.seq, last_event.as_str(), is_torn), (1, 5, END, false));
    assert_eq!(head.hash, "bccc4aab9531fa20c88a60fd2958baede812c36ee9a76f8e13668569fb0dc7b5");

    let Summary { name, created, retention_seconds, .. } = logs.list().unwrap().remove(0);
    assert_eq!((name.as_deref(), retention_seconds), (Some("work"), Some(60)));
    assert_eq!(created, "2026-01-02T03:04:01.678Z");
    for line in stored.lines() {
        let written = json::to_line(&serde_json::from_str::<Record>(line).unwrap());
        assert!(line.starts_with(written.strip_suffix('}').unwrap()), "{written}");
    }
}

#[test]
fn records_that_anybody_can_cause_take_half_of_a_log_and_are_then_counted() {
    let (folder, logs) = logs();
    let mut log = logs.append(ID, 16 << 10).unwrap();
    for _ in 0..1000 {
        log.write_or_count(Source::Supervisor, "visitor", json!({ "port": 80 }));
    }
    log.check().unwrap();
    log.write(Source::Supervisor, END, json!({}));
    assert_eq!(logs.read(ID).unwrap().verify(None).unwrap().last_event, END);

    let text = fs::read_to_string(file(&folder, ID)).unwrap();
    let records: Vec<serde_json::Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    let [visitors @ .., gap, _end] = &records[..] else { panic!("{text}") };
    assert!((8 << 10..9 << 10).contains(&text.len()), "{text}");
    assert_eq!((&gap["event"], &gap["lost"]), (&json!(GAP), &json!(1000 - visitors.len())));
}

#[test]
fn every_change_to_a_byte_or_to_the_order_is_found() {
    let (folder, logs) = logs();
    let mut log = logs.append(ID, u64::MAX).unwrap();
    for number in 0..3 {
        log.write(Source::Guest, "exit", json!({ "code": number }));
    }
    let whole = fs::read_to_string(file(&folder, ID)).unwrap();
    let head = log.head().unwrap();
    let verify = |content: &[u8]| {
        fs::write(file(&folder, ID), content).unwrap();
        logs.read(ID).unwrap().verify(Some(&head)).map(|verified| verified.head)
    };
    assert_eq!(verify(whole.as_bytes()).unwrap(), head);
    for position in 0..whole.len() {
        let mut edited = whole.clone().into_bytes();
        edited[position] ^= 1;
        assert!(verify(&edited).is_err(), "byte {position}");
    }
    let lines: Vec<_> = whole.split_inclusive('\n').collect();
    for (order, wrong) in
        [(&[1, 2][..], 1), (&[0, 2], 2), (&[0, 1], 3), (&[0, 2, 1], 2), (&[0, 0, 1, 2], 2), (&[], 1)]
    {
        let content: String = order.iter().map(|index| lines[*index]).collect();
        assert!(
            matches!(verify(content.as_bytes()), Err(Error::Broken { line, .. }) if line == wrong),
            "{order:?}"
        );
    }
    fs::write(file(&folder, "ba9876543210"), &whole).unwrap();
    assert!(logs.read("ba9876543210").unwrap().verify(None).is_err());
}

#[test]
fn a_guests_text_stays_one_harmless_line_and_reads_back_whole() {
    let (folder, logs) = logs();
    let text = "\"}\n{\"seq\":2}\r\x1b[2J\x7f\u{9b}\u{85}\u{2028}\u{202e}é,\"hash\":\"";
    logs.append(ID, u64::MAX).unwrap().write(Source::Guest, "exit", json!({ "stdout": text }));
    let stored = fs::read_to_string(file(&folder, ID)).unwrap();
    assert!(stored.trim_end().chars().all(|character| matches!(character, ' '..='~' | 'é')), "{stored:?}");
    assert_eq!(serde_json::from_str::<Record>(&stored).unwrap().details["stdout"], text);
    assert_eq!(logs.read(ID).unwrap().verify(None).unwrap().head.seq, 1);
}

#[test]
fn a_log_that_is_opened_again_carries_on_its_chain_and_ends_once() {
    let (_folder, logs) = logs();
    logs.append(ID, u64::MAX).unwrap().write(Source::Guest, "exit", json!({ "stdout": "x".repeat(100_000) }));
    logs.end(ID, "first");
    logs.end(ID, "second");
    let verified = logs.read(ID).unwrap().verify(None).unwrap();
    assert_eq!((verified.head.seq, verified.last_event.as_str()), (2, END));
}

#[test]
fn records_that_were_lost_before_a_resume_leave_a_gap_and_the_chain_goes_on() {
    let (folder, logs) = logs();
    let mut log = logs.append(ID, u64::MAX).unwrap();
    for event in [CREATE, PAUSE] {
        log.write(Source::Supervisor, event, json!({ "note": "é" }));
    }
    let whole = fs::read(file(&folder, ID)).unwrap();
    let first_line = whole.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    for length in first_line..=whole.len() {
        fs::write(file(&folder, ID), &whole[..length]).unwrap();
        logs.append(ID, u64::MAX).unwrap().write(Source::Supervisor, "start", json!({}));
        assert_eq!(logs.read(ID).unwrap().verify(None).unwrap().head.seq, 3, "{length}");
        let mut stored = fs::read(file(&folder, ID)).unwrap();
        let has_gap = String::from_utf8_lossy(&stored).contains(r#""event":"gap""#);
        assert!(stored.starts_with(&whole[..length]) && has_gap == (length < whole.len() - 1), "{length}");

        stored[first_line] ^= 1;
        fs::write(file(&folder, ID), stored).unwrap();
        assert!(
            matches!(logs.read(ID).unwrap().verify(None), Err(Error::Broken { line: 2, .. })),
            "{length}"
        );
    }
}

#[test]
fn a_record_that_is_too_long_loses_its_longest_details_and_not_the_chain() {
    let (folder, logs) = logs();
    let details =
        json!({ "allow": vec!["a.example:443"; 70_000], "deny": "\x7f".repeat(200_000), "kept": 1 });
    logs.append(ID, u64::MAX).unwrap().write(Source::Supervisor, "policy", details);
    assert_eq!(logs.read(ID).unwrap().verify(None).unwrap().head.seq, 1);
    let record: Record = serde_json::from_slice(&fs::read(file(&folder, ID)).unwrap()).unwrap();
    assert_eq!(json!(record.details), json!({ "kept": 1, "omitted": ["deny", "allow"] }));
}

#[test]
fn a_flood_stops_growing_the_log_and_is_counted() {
    let (folder, logs) = logs();
    let mut log = logs.append(ID, 1000).unwrap();
    log.check().unwrap();
    for _ in 0..1000 {
        log.write(Source::Monitor, "file", json!({ "path": "x".repeat(10_000) }));
    }
    assert!(matches!(log.check(), Err(Error::Full(1000))));
    log.write(Source::Supervisor, END, json!({}));
    let stored = fs::read_to_string(file(&folder, ID)).unwrap();
    assert!(stored.len() < 5 << 20);
    let gap: Record = serde_json::from_str(stored.lines().nth_back(1).unwrap()).unwrap();
    assert_eq!(gap.details["lost"].as_u64().unwrap() + gap.seq - 1, 1000);
}

#[test]
fn secrets_are_hidden_whether_known_noticed_cut_or_only_shaped_like_one() {
    let mut redactor = Redactor::new(["open sesame".into(), "open sesame twice".into()]);
    redactor.observe_variable("DB_PASSWORD", "hunter22");
    redactor.observe_variable("EDITOR", "nano");
    for (text, expected) in [
        ("open sesame twice; hunter22 nano", "[redacted]; [redacted] nano"),
        ("cut at open ses", "cut at [redacted]"),
        ("git clone https://me:pw@host/x", "git clone https://me:[redacted]@host/x"),
        ("-H 'Authorization: Basic bWU6cGFzc3dvcmQ='", "-H 'Authorization: Basic [redacted]'"),
        ("API_KEY=abcd1234;rm x", "API_KEY=[redacted];rm x"),
        (r#"{"token": "abcd1234"}"#, r#"{"token": "[redacted]"}"#),
        ("login --password hunter2 --key=abcd", "login --password [redacted] --key=[redacted]"),
        ("sk-0123456789abcdefgh", "sk-[redacted]"),
        (
            "-----BEGIN EC PRIVATE KEY-----\nAAAA\n-----END",
            "-----BEGIN EC PRIVATE KEY-----[redacted]-----END",
        ),
        ("a basic understanding of tokens", "a basic understanding of tokens"),
    ] {
        assert_eq!(redactor.scrub(text.as_bytes(), true), expected);
    }
    redactor.observe_variable("HUGE_TOKEN", &"é".repeat(1 << 20));
    assert_eq!(redactor.scrub(format!("= {}", "é".repeat(30_000)).as_bytes(), true), "= [redacted]");
    let (arguments, are_cut) =
        redactor.scrub_arguments(&["tool", "--api-key", "abcd1234", "long word", "x"], 28);
    assert_eq!((arguments.join(" ").as_str(), are_cut), ("tool --api-key [redacted] long", true));
}

#[test]
fn each_log_is_kept_for_its_own_retention_and_while_its_sandbox_exists() {
    let (folder, logs) = logs();
    for (id, retention) in
        [("short", Some(60)), ("long", Some(7200)), ("forever", None), ("paused", Some(60))]
    {
        logs.append(id, u64::MAX).unwrap().write(
            Source::Supervisor,
            CREATE,
            json!({ "retention_seconds": retention }),
        );
        File::open(file(&folder, id))
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(3600))
            .unwrap();
    }
    logs.prune(|id| id == "paused");
    let mut kept: Vec<_> = logs.list().unwrap().into_iter().map(|log| log.id).collect();
    kept.sort();
    assert_eq!(kept, ["forever", "long", "paused"]);
}

#[test]
fn space_is_reserved_past_the_end_until_the_log_is_closed() {
    use std::os::unix::fs::MetadataExt;

    let (folder, logs) = logs();
    let spare_bytes = || {
        let file = fs::metadata(file(&folder, ID)).unwrap();
        (file.blocks() * 512).saturating_sub(file.len())
    };
    let mut log = logs.append(ID, u64::MAX).unwrap();
    log.reserve_space();
    for _ in 0..8 {
        log.write(Source::Guest, "exit", json!({ "stdout": "x".repeat(100 << 10) }));
        log.check().unwrap();
        assert!(spare_bytes() >= 256 << 10);
    }
    drop(log);
    logs.end(ID, "its supervisor died");
    assert!(spare_bytes() < 128 << 10);
    assert_eq!(logs.read(ID).unwrap().verify(None).unwrap().last_event, END);
}
