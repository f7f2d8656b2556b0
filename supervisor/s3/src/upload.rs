//! Multipart uploads, for objects that are too large for one request.

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use serde::Deserialize;
use tempfile::NamedTempFile;
use ureq::http::Method;

use crate::bucket::{EtagResult, unquote, version_of};
use crate::response::parse;
use crate::service::S3Request;
use crate::{Bucket, Error, Precondition, lock, orphans};

pub(crate) const PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// The largest object. Its parts have just under 32 MiB.
const MAX_SIZE: u64 = 300 << 30;
const PARALLEL_PARTS: usize = 4;
const MAX_ABANDONED: usize = 1024;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CreateMultipartResult {
    upload_id: String,
}

/// Cuts a reader into numbered parts.
struct PartReader<'a> {
    reader: &'a mut (dyn Read + Send),
    left: u64,
    parts_taken: u64,
}

impl PartReader<'_> {
    /// The next part and its number.
    fn take(&mut self, length: u64) -> Result<Option<(u64, Vec<u8>)>, Error> {
        let mut bytes = vec![0; length.min(self.left) as usize];
        self.reader.read_exact(&mut bytes).map_err(Error::Source)?;
        self.left -= bytes.len() as u64;
        self.parts_taken += 1;
        Ok((!bytes.is_empty()).then_some((self.parts_taken, bytes)))
    }
}

/// Uploads objects of any size to a bucket, and aborts the multipart uploads that fail.
pub struct Uploader {
    bucket: Arc<Bucket>,
    /// The folder with a record of each multipart upload that is in progress.
    records: Option<PathBuf>,
    /// The keys and ids of failed uploads that have not been aborted yet.
    abandoned: Mutex<Vec<(String, String)>>,
}

impl Uploader {
    /// With a folder for `records`, [`Self::abort_orphans`] also finds the uploads of processes that were killed.
    pub fn new(bucket: Arc<Bucket>, records: Option<PathBuf>) -> Self {
        Self { bucket, records, abandoned: Mutex::default() }
    }

    /// Aborts the uploads whose process on this host has died, and those under `prefix` that have been idle for a
    /// day. What the store or the credentials do not allow is left for a later call.
    pub fn abort_orphans(&self, prefix: &str) {
        orphans::abort_orphans(&self.bucket, self.records.as_deref(), prefix);
    }

    /// Stores the next `size` bytes of `reader` in bounded memory, and returns the object's version.
    pub fn upload(
        &self,
        key: &str,
        reader: &mut (dyn Read + Send),
        size: u64,
        precondition: Precondition,
    ) -> Result<String, Error> {
        match size {
            ..=PART_BYTES => {
                let mut source = PartReader { reader, left: size, parts_taken: 0 };
                self.bucket.put(key, &source.take(size)?.unwrap_or_default().1, precondition)
            }
            MAX_SIZE.. => Err(Error::TooLarge(MAX_SIZE)),
            _ => self.upload_in_parts(key, reader, size, precondition),
        }
    }

    pub(crate) fn upload_in_parts(
        &self,
        key: &str,
        reader: &mut (dyn Read + Send),
        size: u64,
        precondition: Precondition,
    ) -> Result<String, Error> {
        let source = PartReader { reader, left: size, parts_taken: 0 };
        let id = self.bucket.write_id();
        let begin = self.bucket.call(Method::POST, key, &[("uploads", "")]);
        let begin = begin.with_headers(self.bucket.new_object_headers(key)).with_headers([id.clone()]);
        let CreateMultipartResult { upload_id } = parse(self.bucket.send(&begin)?.body(), "upload id")?;
        let record = self
            .records
            .as_ref()
            .and_then(|folder| orphans::record_upload(&self.bucket, folder, key, &upload_id));
        let stored = self.send_parts(key, &upload_id, source).and_then(|parts| {
            self.complete(key, &upload_id, &parts, precondition)
                .or_else(|error| self.bucket.recover_own_write(key, &id.1, error))
        });
        if stored.is_err() {
            lock(&self.abandoned).push((key.into(), upload_id));
            // The abort may fail too, and this process end before the store is back.
            if let Some(Err(error)) = record.map(NamedTempFile::keep) {
                tracing::debug!(%error, key, "cannot keep the record of a failed multipart upload");
            }
        }
        self.abort_abandoned();
        stored
    }

    /// Aborts the uploads that have failed. Those that cannot be aborted yet are left for the next call.
    pub(crate) fn abort_abandoned(&self) {
        let mut uploads = mem::take(&mut *lock(&self.abandoned));
        while let Some((key, id)) = uploads.last() {
            match self.bucket.abort_upload(key, id) {
                Err(error) if error.status().is_none() || error.is_transient() => break,
                Err(error) => tracing::debug!(%error, key, "the store refuses to abort a multipart upload"),
                Ok(()) => {}
            }
            uploads.pop();
        }
        lock(&self.abandoned).extend(uploads.into_iter().take(MAX_ABANDONED));
    }

    /// Returns each part's number and version, in order.
    fn send_parts(&self, key: &str, id: &str, source: PartReader) -> Result<Vec<(u64, String)>, Error> {
        let length = PART_BYTES.max(source.left.div_ceil(MAX_PARTS));
        let source = Mutex::new(source);
        let sent = Mutex::new(Ok(Vec::new()));
        let send_next = || {
            let Some((number, body)) = lock(&source).take(length)? else { return Ok(None) };
            let call =
                self.bucket.put_call(key, &[("partNumber", &number.to_string()), ("uploadId", id)], &body);
            Ok(Some((number, version_of(&self.bucket.send(&call)?)?)))
        };
        let work = || {
            while let Some(part) = send_next().transpose() {
                let mut sent = lock(&sent);
                match (part, &mut *sent) {
                    (Ok(part), Ok(parts)) => parts.push(part),
                    (Err(error), Ok(_)) => {
                        *sent = Err(error);
                        return;
                    }
                    (_, Err(_)) => return,
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..PARALLEL_PARTS {
                scope.spawn(work);
            }
        });
        let mut parts = mem::replace(&mut *lock(&sent), Ok(Vec::new()))?;
        parts.sort();
        Ok(parts)
    }

    fn complete(
        &self,
        key: &str,
        id: &str,
        parts: &[(u64, String)],
        precondition: Precondition,
    ) -> Result<String, Error> {
        let describe = |(number, version): &(u64, String)| {
            let version = quick_xml::escape::escape(version);
            format!("<Part><PartNumber>{number}</PartNumber><ETag>\"{version}\"</ETag></Part>")
        };
        let parts: String = parts.iter().map(describe).collect();
        let body = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        let call =
            S3Request { body: body.as_bytes(), ..self.bucket.call(Method::POST, key, &[("uploadId", id)]) };
        let call = call.with_headers(precondition.header());
        Ok(unquote(&parse::<EtagResult>(self.bucket.send(&call)?.body(), "answer to an upload")?.tag))
    }
}
