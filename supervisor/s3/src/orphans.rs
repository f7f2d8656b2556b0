//! Multipart uploads whose uploader was killed. A store keeps their parts, and bills for them, until they are aborted.
//!
//! An uploader on this host locks a file that records its upload, so an unlocked record shows at once that it has
//! died. An uploader on another host is presumed dead once its upload has been idle for a day.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use ureq::http::Method;

use crate::response::parse;
use crate::{Bucket, Error};

/// An upload that has gained no part for this long is taken for an orphan. A part has at most 32 MiB.
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
struct UploadRecord {
    bucket_url: String,
    key: String,
    upload_id: String,
}

#[derive(Deserialize)]
struct Uploads {
    #[serde(default, rename = "Upload")]
    uploads: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
    initiated: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    #[serde(default, rename = "Part")]
    parts: Vec<Part>,
    is_truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Part {
    part_number: u16,
    last_modified: String,
}

/// Aborts the orphans that have a record in `folder`, and those under `prefix` that have been idle for a day.
pub fn abort_orphans(bucket: &Bucket, folder: Option<&Path>, prefix: &str) {
    let records = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
    for path in records.map(|record| record.path()) {
        if let Some(record) = read_unlocked(&path).filter(|record| record.bucket_url == bucket.url()) {
            let aborted = bucket.abort_upload(&record.key, &record.upload_id).map_err(io::Error::other);
            if let Err(error) = aborted.and_then(|()| fs::remove_file(&path)) {
                tracing::debug!(%error, key = record.key, "cannot clear an orphaned multipart upload");
            }
        }
    }
    if let Err(error) = abort_idle(bucket, prefix) {
        tracing::debug!(%error, prefix, "cannot abort idle multipart uploads");
    }
}

/// Writes and locks the record of an upload. Dropping it removes it. If it cannot be written the upload goes on
/// without one, since pushing snapshots is how a full disk gets emptied.
pub fn record_upload(bucket: &Bucket, folder: &Path, key: &str, upload_id: &str) -> Option<NamedTempFile> {
    let record = UploadRecord { bucket_url: bucket.url(), key: key.into(), upload_id: upload_id.into() };
    let written = write_locked(folder, &record);
    written.inspect_err(|error| tracing::debug!(%error, key, "cannot record a multipart upload")).ok()
}

/// It takes only the first page of uploads, which holds 1,000.
fn abort_idle(bucket: &Bucket, prefix: &str) -> Result<(), Error> {
    let listing = bucket.send(&bucket.call(Method::GET, "", &[("prefix", prefix), ("uploads", "")]))?;
    let Uploads { uploads } = parse(listing.body(), "list of uploads")?;
    for Upload { key, upload_id, initiated } in uploads {
        if key.starts_with(prefix) && is_old(&initiated) && !has_recent_part(bucket, &key, &upload_id)? {
            bucket.abort_upload(&key, &upload_id)?;
        }
    }
    Ok(())
}

fn has_recent_part(bucket: &Bucket, key: &str, upload_id: &str) -> Result<bool, Error> {
    const WHAT: &str = "list of parts";
    let mut after = 0;
    loop {
        let marker = after.to_string();
        let call = bucket.call(Method::GET, key, &[("part-number-marker", &marker), ("uploadId", upload_id)]);
        let Parts { parts, is_truncated } = parse(bucket.send(&call)?.body(), WHAT)?;
        let is_active = parts.iter().any(|part| !is_old(&part.last_modified));
        if is_active || !is_truncated {
            return Ok(is_active);
        }
        let last = parts.last().map(|part| part.part_number).filter(|last| *last > after);
        after = last.ok_or(Error::Malformed(WHAT))?;
    }
}

fn write_locked(folder: &Path, record: &UploadRecord) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    let file = NamedTempFile::new_in(folder)?;
    // Until it is locked it is empty, and so is left alone.
    file.as_file().lock()?;
    serde_json::to_writer(&file, record)?;
    Ok(file)
}

/// `None` if the upload is still in progress, or its record is not complete yet.
fn read_unlocked(path: &Path) -> Option<UploadRecord> {
    let file = File::open(path).ok()?;
    file.try_lock().ok()?;
    serde_json::from_reader(BufReader::new(file)).ok()
}

/// This host's clock is close enough: a store refuses requests from one that is over 15 minutes from its own.
fn is_old(time: &str) -> bool {
    humantime::parse_rfc3339(time).is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_IDLE))
}
