//! The object in which a folder keeps its files' attributes.
//!
//! A listing has no metadata, so attributes on the objects themselves would cost a request for each file.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::s3::Attributes;

use super::failure::Result;
use crate::{Bucket, Error, Precondition, listing};

pub const NAME: &str = ".thawbox-attributes";
const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 2 << 20;
/// How often a change is tried, while other sandboxes' changes conflict with it.
const MAX_ATTEMPTS: usize = 16;

#[derive(Clone, Default)]
pub struct Index {
    /// The ETag of the index's object, if that exists.
    pub version: Option<String>,
    files: BTreeMap<String, FileRecord>,
}

#[derive(Serialize, Deserialize)]
struct Document {
    version: u32,
    files: BTreeMap<String, FileRecord>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct FileRecord {
    executable: bool,
    /// The two fields below hold only while the file has this ETag.
    etag: String,
    link: bool,
    /// Seconds and nanoseconds.
    mtime: Option<(u64, u32)>,
}

impl Index {
    pub fn fetch(bucket: &Bucket, folder: &str) -> Result<Self> {
        let key = format!("{folder}{NAME}");
        let (bytes, version) = match bucket.get(&key, MAX_BYTES) {
            Err(error) if error.is_missing() => return Ok(Self::default()),
            // AWS answers 403 for a missing object, if the credentials may list only a prefix.
            Err(error) if error.is_denied() && listing::list(bucket, &key, "", true)?.keys.is_empty() => {
                return Ok(Self::default());
            }
            fetched => fetched?,
        };
        let document = serde_json::from_slice(&bytes).ok().filter(|read: &Document| read.version == FORMAT);
        Ok(Self { version: Some(version), files: document.ok_or(Error::Malformed(NAME))?.files })
    }

    pub fn get(&self, name: &str, version: &str) -> Attributes {
        let Some(FileRecord { executable, etag, link, mtime }) = self.files.get(name) else {
            return Attributes::default();
        };
        let time = |(seconds, nanos): (u64, u32)| Duration::new(seconds, nanos.min(999_999_999));
        let modified = mtime.filter(|_| etag == version).map(time);
        Attributes { executable: *executable, link: *link && etag == version, modified }
    }

    pub fn set(&mut self, name: &str, version: &str, attributes: Attributes) {
        let Attributes { executable, link, modified } = attributes;
        let etag = if link || modified.is_some() { version.into() } else { String::new() };
        let mtime = modified.map(|time| (time.as_secs(), time.subsec_nanos()));
        self.files.insert(name.into(), FileRecord { executable, etag, link, mtime });
        if attributes == Attributes::default() {
            self.remove(name);
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.files.remove(name);
    }

    /// Stores what `change` does, unless that is nothing, without undoing anyone else's change.
    pub fn update(&mut self, bucket: &Bucket, folder: &str, change: impl Fn(&mut Self)) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let mut new = self.clone();
            change(&mut new);
            if new.files == self.files {
                return Ok(());
            }
            let document = Document { version: FORMAT, files: new.files };
            let bytes = serde_json::to_vec(&document).ok().filter(|bytes| bytes.len() as u64 <= MAX_BYTES);
            let precondition = Precondition::of(self.version.as_deref());
            match bucket.put(&format!("{folder}{NAME}"), &bytes.ok_or(Errno::NOSPC)?, precondition) {
                Err(error) if error.is_conflict() => *self = Self::fetch(bucket, folder)?,
                stored => {
                    *self = Self { version: Some(stored?), files: document.files };
                    return Ok(());
                }
            }
        }
        Err(Errno::BUSY.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_is_read_and_only_the_executable_bit_outlasts_new_content() {
        let stored =
            r#"{"version":1,"files":{"a":{"executable":true,"etag":"e","link":true,"mtime":[5,6]}}}"#;
        let document: Document = serde_json::from_str(stored).unwrap();
        assert_eq!((NAME, document.version), (".thawbox-attributes", FORMAT));
        assert_eq!(serde_json::to_string(&document).unwrap(), stored);
        let index = Index { version: None, files: document.files };
        let modified = Some(Duration::new(5, 6));
        assert_eq!(index.get("a", "e"), Attributes { executable: true, link: true, modified });
        assert_eq!(index.get("a", "new"), Attributes { executable: true, ..Attributes::default() });
    }
}
