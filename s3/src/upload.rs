//! Objects that are too large for one request.

use std::io::Read;
use std::sync::Mutex;
use std::{mem, thread};

use serde::Deserialize;
use ureq::http::Method;

use crate::bucket::{Tagged, unquote, version_of, write_id};
use crate::service::{Call, parse};
use crate::{Bucket, Error, Expect, lock};

pub(crate) const PART: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// Parts of up to 32 MiB.
const MAX_SIZE: u64 = 300 << 30;
const PARALLEL_PARTS: usize = 4;
const MAX_ABANDONED: usize = 1024;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Begun {
    upload_id: String,
}

/// What is left of an upload's bytes.
struct Source<'a> {
    reader: &'a mut (dyn Read + Send),
    left: u64,
    parts_taken: u64,
}

impl Source<'_> {
    /// The next part and its number.
    fn take(&mut self, length: u64) -> Result<Option<(u64, Vec<u8>)>, Error> {
        let mut bytes = vec![0; length.min(self.left) as usize];
        self.reader.read_exact(&mut bytes).map_err(Error::Source)?;
        (self.left, self.parts_taken) = (self.left - bytes.len() as u64, self.parts_taken + 1);
        Ok((!bytes.is_empty()).then_some((self.parts_taken, bytes)))
    }
}

impl Bucket {
    /// Stores the next `size` bytes of `reader` in bounded memory, and returns the object's version.
    pub fn upload(
        &self,
        key: &str,
        reader: &mut (dyn Read + Send),
        size: u64,
        expect: Expect,
    ) -> Result<String, Error> {
        let mut source = Source { reader, left: size, parts_taken: 0 };
        match size {
            ..=PART => return self.put(key, &source.take(size)?.unwrap_or_default().1, expect),
            MAX_SIZE.. => return Err(Error::TooLarge(MAX_SIZE)),
            _ => {}
        }
        let id = write_id();
        let begin = Call { headers: vec![id.clone()], ..self.call(Method::POST, key, &[("uploads", "")]) };
        let Begun { upload_id } = parse(self.send(&begin)?.body(), "upload id")?;
        let stored = self.send_parts(key, &upload_id, source).and_then(|parts| {
            self.complete(key, &upload_id, &parts, expect).or_else(|error| self.recognise(key, &id.1, error))
        });
        if stored.is_err() {
            lock(&self.abandoned).push((key.into(), upload_id));
        }
        self.abort_abandoned();
        stored
    }

    /// Aborts the uploads that have failed. Those that cannot be aborted yet are left for the next call.
    pub(crate) fn abort_abandoned(&self) {
        let mut uploads = mem::take(&mut *lock(&self.abandoned));
        while let Some((key, id)) = uploads.last() {
            match self.send(&self.call(Method::DELETE, key, &[("uploadId", id)])) {
                Err(error) if error.status().is_none() || error.is_transient() => break,
                _ => drop(uploads.pop()),
            }
        }
        lock(&self.abandoned).extend(uploads.into_iter().take(MAX_ABANDONED));
    }

    /// Returns each part's number and version, in order.
    fn send_parts(&self, key: &str, id: &str, source: Source) -> Result<Vec<(u64, String)>, Error> {
        let length = PART.max(source.left.div_ceil(MAX_PARTS));
        let (source, sent) = (Mutex::new(source), Mutex::new(Ok(Vec::new())));
        let send_next = || {
            let Some((number, body)) = lock(&source).take(length)? else { return Ok(None) };
            let call = self.call(Method::PUT, key, &[("partNumber", &number.to_string()), ("uploadId", id)]);
            Ok(Some((number, version_of(&self.send(&Call { body: &body, ..call })?)?)))
        };
        let work = || {
            while let Some(part) = send_next().transpose() {
                let mut sent = lock(&sent);
                match (part, &mut *sent) {
                    (Ok(part), Ok(parts)) => parts.push(part),
                    (Err(error), Ok(_)) => return *sent = Err(error),
                    (_, Err(_)) => return,
                }
            }
        };
        thread::scope(|scope| (0..PARALLEL_PARTS).for_each(|_| drop(scope.spawn(work))));
        let mut parts = mem::replace(&mut *lock(&sent), Ok(Vec::new()))?;
        parts.sort();
        Ok(parts)
    }

    fn complete(
        &self,
        key: &str,
        id: &str,
        parts: &[(u64, String)],
        expect: Expect,
    ) -> Result<String, Error> {
        let describe = |(number, version): &(u64, String)| {
            let version = quick_xml::escape::escape(version);
            format!("<Part><PartNumber>{number}</PartNumber><ETag>\"{version}\"</ETag></Part>")
        };
        let parts: String = parts.iter().map(describe).collect();
        let body = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        let mut call = Call { body: body.as_bytes(), ..self.call(Method::POST, key, &[("uploadId", id)]) };
        call.headers.extend(expect.header());
        Ok(unquote(&parse::<Tagged>(self.send(&call)?.body(), "answer to an upload")?.tag))
    }
}
