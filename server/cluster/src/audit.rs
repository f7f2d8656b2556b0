//! Audit logs in S3. A log grows by segments, each of which says where in the log it begins.
//!
//! A later segment replaces all that follows its beginning, and those of a later owner count as later. So the records
//! that a server uploads after it has lost a sandbox never break the chain.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use thawbox_audit::Logs;
use thawbox_store::{AtomicFile, IoContext, in_parallel};

use crate::store::Listed;
use crate::{EncryptedStore, Error};

const FOLDER: &str = "audit/";
/// Small segments are merged up to this size.
const MAX_SEGMENT: u64 = 8 << 20;
/// How many segments are downloaded at once.
const BATCH: usize = 8;

/// The logs of all the cluster's sandboxes, and this host's copies. Every call blocks.
#[derive(Clone)]
pub struct AuditArchive {
    store: Arc<EncryptedStore>,
    logs: Logs,
}

/// What the store has of one log.
#[derive(Default)]
pub struct AuditSegments {
    /// In order, with no gaps.
    segments: Vec<Segment>,
    /// How many uploads this owner has begun.
    uploads: u64,
}

/// Its name is `EPOCH-NUMBER-OFFSET-RETENTION`. The last is in seconds, and is empty for a log that is kept for ever.
#[derive(Clone, Debug, PartialEq)]
struct Segment {
    epoch: u32,
    number: u64,
    offset: u64,
    retention: Option<u64>,
    /// As much of it as counts.
    length: u64,
}

impl Segment {
    fn parse(name: &str, length: u64) -> Option<Self> {
        let [epoch, number, offset, retention] = Vec::from_iter(name.split('-')).try_into().ok()?;
        Some(Self {
            epoch: epoch.parse().ok()?,
            number: number.parse().ok()?,
            offset: offset.parse().ok()?,
            retention: retention.parse().ok(),
            length,
        })
    }

    fn name(&self, id: &str) -> String {
        let Self { epoch, number, offset, retention, length: _ } = self;
        format!(
            "{FOLDER}{id}/{epoch}-{number}-{offset}-{}",
            retention.map(|seconds| seconds.to_string()).unwrap_or_default()
        )
    }
}

impl AuditSegments {
    fn of(mut all: Vec<Segment>) -> Self {
        all.sort_by_key(|segment| (segment.epoch, segment.number));
        let mut log = Self::default();
        for segment in all {
            if segment.offset <= log.end() {
                log.push(segment);
            }
        }
        log
    }

    fn end(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.offset + last.length)
    }

    /// Returns the segments that it replaces.
    fn push(&mut self, segment: Segment) -> Vec<Segment> {
        let replaced =
            self.segments.split_off(self.segments.partition_point(|old| old.offset < segment.offset));
        if let Some(last) = self.segments.last_mut() {
            last.length = segment.offset - last.offset;
        }
        self.segments.push(segment);
        replaced
    }

    /// Where a segment for a log of `size` begins. It takes in those before it that are no longer than itself, so
    /// that a log has few.
    fn next_offset(&self, size: u64) -> u64 {
        let mut offset = self.end();
        for last in self.segments.iter().rev() {
            if last.length > size - offset || size - last.offset > MAX_SEGMENT {
                break;
            }
            offset = last.offset;
        }
        offset
    }
}

impl AuditArchive {
    /// Between `store` and this host's `logs`.
    pub fn new(store: &Arc<EncryptedStore>, logs: Logs) -> Self {
        Self { store: store.clone(), logs }
    }

    /// What the store has of the log of the sandbox `id`.
    pub fn find(&self, id: &str) -> Result<AuditSegments, Error> {
        let listed = self.store.list(&format!("{FOLDER}{id}/"))?;
        Ok(AuditSegments::of(
            listed.iter().filter_map(|object| Segment::parse(&object.name, object.size)).collect(),
        ))
    }

    /// Puts the stored log in the place of this host's copy, if there is one in the store.
    pub fn download(&self, id: &str) -> Result<AuditSegments, Error> {
        let stored = self.find(id)?;
        let path = self.logs.path(id);
        if let Some(folder) = path.parent().filter(|_| !stored.segments.is_empty()) {
            let mut copy = AtomicFile::new(folder)?;
            for batch in stored.segments.chunks(BATCH) {
                for (segment, mut bytes) in
                    batch.iter().zip(in_parallel(batch, |segment| self.store.get(&segment.name(id)))?)
                {
                    bytes.truncate(segment.length as usize);
                    copy.write_all(&bytes).io_context("write", &path)?;
                }
            }
            copy.publish_unsynced(&path)?;
        }
        Ok(stored)
    }

    /// Uploads what this host's copy has beyond the `stored` segments, as the sandbox's owner in this `epoch`.
    pub fn upload(&self, id: &str, epoch: u32, stored: &mut AuditSegments) -> Result<(), Error> {
        let path = self.logs.path(id);
        let file = match File::open(&path).io_context("open", &path) {
            Err(error) if error.is_not_found() => return Ok(()),
            file => file?,
        };
        let size = file.metadata().io_context("inspect", &path)?.len();
        while stored.end() < size {
            let offset = stored.next_offset(size);
            let mut bytes = vec![0; (size - offset).min(MAX_SEGMENT) as usize];
            file.read_exact_at(&mut bytes, offset).io_context("read", &path)?;
            stored.uploads += 1;
            let retention =
                stored.segments.first().map_or_else(|| retention_in(&bytes), |first| first.retention);
            let segment =
                Segment { epoch, number: stored.uploads, offset, retention, length: bytes.len() as u64 };
            self.store.put(&segment.name(id), &bytes[..], segment.length)?;
            let replaced: Vec<_> = stored.push(segment).iter().map(|segment| segment.name(id)).collect();
            // Nobody need wait for that, and one that stays goes with the log.
            let store = self.store.clone();
            if !replaced.is_empty() {
                std::thread::spawn(move || replaced.iter().try_for_each(|name| store.delete(name)));
            }
        }
        Ok(())
    }

    /// Deletes the logs that have outlived their retention, unless their sandbox still `exists`.
    pub fn prune(&self, exists: impl Fn(&str) -> bool) -> Result<(), Error> {
        let listed = self.store.list(FOLDER)?;
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        for object in &listed {
            if let Some((id, name)) = object.name.split_once('/') {
                logs.entry(id).or_default().push((object, Segment::parse(name, object.size)));
            }
        }
        let now = Duration::from_millis(crate::now());
        let is_due = |(object, segment): &(&Listed, Option<Segment>)| {
            let retention = segment.as_ref().and_then(|segment| segment.retention);
            retention.is_some_and(|seconds| now.saturating_sub(object.stored).as_secs() > seconds)
        };
        logs.retain(|id, segments| segments.iter().all(is_due) && !exists(id));
        let due = Vec::from_iter(logs.values().flatten());
        in_parallel(&due, |(object, _)| self.store.delete(&format!("{FOLDER}{}", object.name))).map(drop)
    }
}

/// What the first record of a log says.
fn retention_in(log: &[u8]) -> Option<u64> {
    let first = log.split(|byte| *byte == b'\n').next()?;
    serde_json::from_slice::<serde_json::Value>(first).ok()?["retention_seconds"].as_u64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_owner_overrides_what_an_earlier_one_has_added_since() {
        let names =
            [("2-1-150-60", 30), ("1-1-0-60", 100), ("1-2-100-60", 50), ("1-3-0-60", 220), ("1-4-220-60", 9)];
        let segments = names.map(|(name, length)| Segment::parse(name, length).unwrap());
        let log = AuditSegments::of(segments.into());
        let parts = Vec::from_iter(log.segments.iter().map(|segment| (segment.name("id"), segment.length)));
        assert_eq!(parts, [("audit/id/1-3-0-60".into(), 150), ("audit/id/2-1-150-60".into(), 30)]);
    }

    #[test]
    fn a_log_that_grows_by_little_has_few_segments_and_is_not_uploaded_often() {
        let mut log = AuditSegments::default();
        let mut uploaded = 0;
        for number in 1..=1000 {
            let offset = log.next_offset(100 * number);
            log.push(Segment { epoch: 1, number, offset, retention: None, length: 100 * number - offset });
            uploaded += 100 * number - offset;
            assert!(log.segments.len() <= 10 && log.end() == 100 * number);
        }
        assert!(uploaded < 10 * log.end(), "{uploaded}");
    }

    #[test]
    fn the_retention_is_that_of_the_first_record() {
        let fixture = include_bytes!("../../../supervisor/audit/fixtures/log-1.jsonl");
        assert_eq!([retention_in(fixture), retention_in(b"torn")], [Some(60), None]);
    }
}
