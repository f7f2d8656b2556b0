//! Reading and appending at the end of a log.

use std::fs;
use std::iter::from_fn;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tempfile::TempDir;
use thawbox_audit::{CREATE, Logs, PAUSE, Reader, Record, Source};

const ID: &str = "0123456789ab";

struct Fixture {
    logs: Logs,
    path: PathBuf,
    _folder: TempDir,
}

impl Fixture {
    fn new(content: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(format!("{ID}.jsonl"));
        fs::write(&path, content).unwrap();
        Self { logs: Logs::new(folder.path().into()), path, _folder: folder }
    }

    fn reader(&self) -> Reader {
        self.logs.read(ID).unwrap()
    }
}

fn time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

/// A record without a valid hash, which only verification would notice.
fn line(seq: u64, seconds: u64, padding: usize) -> String {
    let time = humantime::format_rfc3339_millis(time(seconds));
    let text = "x".repeat(padding);
    format!(r#"{{"seq":{seq},"time":"{time}","source":"guest","event":"exit","stdout":"{text}","hash":""}}"#)
        + "\n"
}

/// The numbers of the records that `next` yields.
fn numbers(next: impl FnMut() -> Option<Vec<u8>>) -> Vec<u64> {
    from_fn(next)
        .filter_map(|line| serde_json::from_slice(&line).ok())
        .map(|record: Record| record.seq)
        .collect()
}

/// How many bytes this thread reads during `work`, by the kernel's count.
fn bytes_read(work: impl FnOnce()) -> u64 {
    let read = || fs::read_to_string("/proc/thread-self/io").unwrap();
    let total = |text: &str| text.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
    let before = read();
    work();
    // The first look at the counter is a read too.
    total(&read()) - total(&before) - before.len() as u64
}

#[test]
fn using_the_end_reads_as_many_bytes_of_a_long_log_as_of_a_short_one() {
    let [short, long] = [500, 50_000].map(|count| {
        // All numbers have six digits, so that the two logs' lines are equally long.
        let last = 100_000 + count;
        let fixture = Fixture::new(String::from_iter((100_001..=last).map(|seq| line(seq, seq, 0))));
        let mut reader = fixture.reader();
        let search = bytes_read(|| {
            reader.seek_to_time(time(last - 1)).unwrap();
            assert_eq!(numbers(|| reader.next_line().unwrap()), [last - 1, last]);
        });
        let tail = bytes_read(|| {
            reader.seek_to_last(3).unwrap();
            assert_eq!(numbers(|| reader.next_line().unwrap()), [last - 2, last - 1, last]);
        });
        let append = bytes_read(|| {
            let mut log = fixture.logs.append(ID, u64::MAX).unwrap();
            assert_eq!(log.write(Source::Supervisor, PAUSE, json!({})), last + 2);
        });
        let end = bytes_read(|| fixture.logs.end(ID, "removed"));
        (search, [tail, append, end])
    });
    assert_eq!(short.1, long.1);
    assert!(long.1.iter().all(|bytes| (1..8 << 10).contains(bytes)), "{long:?}");
    // A hundred times as many records take seven more steps of the binary search.
    assert!(long.0 < short.0 + (80 << 10), "{short:?} and {long:?}");
}

#[test]
fn seeks_land_between_the_right_records_despite_long_and_torn_lines() {
    let torn = r#"{"seq":"#;
    let lines = [
        line(1, 10, 0),
        line(2, 20, 70_000),
        format!("{torn}\n\n"),
        line(3, 20, 0),
        line(4, 30, 1000),
        torn.into(),
    ];
    let fixture = Fixture::new(lines.concat());
    let mut reader = fixture.reader();
    for (seconds, earlier) in [(0, 0), (10, 0), (11, 1), (20, 1), (21, 3), (30, 3), (31, 4)] {
        reader.seek_to_time(time(seconds)).unwrap();
        assert_eq!(numbers(|| reader.next_line().unwrap()), Vec::from_iter(earlier + 1..=4), "{seconds}");
        reader.seek_to_time(time(seconds)).unwrap();
        assert_eq!(
            numbers(|| reader.previous_line().unwrap()),
            Vec::from_iter((1..=earlier).rev()),
            "{seconds}"
        );
    }
    for (count, first) in [(0, 5), (1, 4), (2, 3), (4, 3), (5, 2), (6, 1), (u64::MAX, 1)] {
        reader.seek_to_last(count).unwrap();
        assert_eq!(numbers(|| reader.next_line().unwrap()), Vec::from_iter(first..=4), "{count}");
    }

    let empty = Fixture::new("");
    let mut reader = empty.reader();
    reader.seek_to_last(1).unwrap();
    reader.seek_to_time(time(1)).unwrap();
    assert_eq!([reader.previous_line().unwrap(), reader.next_line().unwrap()], [None, None]);
}

#[test]
fn a_dead_sandboxs_log_takes_a_rollback_and_a_pause_wherever_it_was_cut() {
    let fixture = Fixture::new("");
    let write = |events: &[&str]| {
        let mut log = fixture.logs.append(ID, u64::MAX).unwrap();
        for event in events {
            log.write(Source::Supervisor, event, json!({}));
        }
        fs::read(&fixture.path).unwrap()
    };
    let paused = write(&[CREATE, PAUSE]);
    let running = write(&["start", "command"]);
    fs::write(&fixture.path, &running[..running.len() - 10]).unwrap();
    // Cutting this one also covers a crash during the rollback itself.
    let rolled_back = write(&["rollback", PAUSE]);

    for length in paused.len()..rolled_back.len() {
        fs::write(&fixture.path, &rolled_back[..length]).unwrap();
        assert!(write(&["rollback", PAUSE]).starts_with(&rolled_back[..length]));
        let verified = fixture.reader().verify(None).unwrap_or_else(|error| panic!("{length}: {error}"));
        assert!(verified.last_event == PAUSE && !verified.is_torn, "{length}");

        let mut reader = fixture.reader();
        reader.seek_to_last(2).unwrap();
        let record: Record = serde_json::from_slice(&reader.next_line().unwrap().unwrap()).unwrap();
        assert_eq!(record.event, "rollback", "{length}");
    }
}
