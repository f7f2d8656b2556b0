//! Lists a bucket's keys with `ListObjectsV2`, a page at a time.

use std::collections::BTreeMap;
use std::time::SystemTime;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use ureq::http::Method;

use crate::bucket::unquote;
use crate::response::parse;
use crate::{Bucket, Error, Object};

const WHAT: &str = "listing";

/// Consecutive keys, without the prefix that was asked for.
pub(crate) struct Page {
    /// A key that stands for all those in a folder ends in a slash, and has no object.
    pub keys: BTreeMap<String, Option<Object>>,
    /// The last key, if more follow.
    pub until: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListBucketResult {
    #[serde(default)]
    contents: Vec<ListedObject>,
    #[serde(default)]
    common_prefixes: Vec<CommonPrefix>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedObject {
    key: String,
    #[serde(default)]
    e_tag: String,
    size: u64,
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CommonPrefix {
    prefix: String,
}

/// All objects under `prefix`, a page at a time, for as long as `visit` returns true.
pub(crate) fn walk(
    bucket: &Bucket,
    prefix: &str,
    mut visit: impl FnMut(String, Object) -> bool,
) -> Result<(), Error> {
    let mut after = Some(String::new());
    while let Some(last) = after {
        let Page { keys, until } = list(bucket, prefix, &last, false)?;
        let goes_on = keys.into_iter().all(|(key, object)| object.is_none_or(|object| visit(key, object)));
        after = until.filter(|_| goes_on);
    }
    Ok(())
}

/// The keys under `prefix` that follow `after`, or all if that is empty.
pub(crate) fn list(bucket: &Bucket, prefix: &str, after: &str, by_folder: bool) -> Result<Page, Error> {
    let start = format!("{prefix}{after}");
    let mut token = None::<String>;
    let mut keys = BTreeMap::new();
    loop {
        let mut query = vec![("list-type", "2"), ("encoding-type", "url"), ("prefix", prefix)];
        query.extend(by_folder.then_some(("delimiter", "/")));
        query.extend((!after.is_empty()).then_some(("start-after", start.as_str())));
        query.extend(token.as_deref().map(|token| ("continuation-token", token)));
        let document: ListBucketResult =
            parse(bucket.send(&bucket.call(Method::GET, "", &query))?.body(), WHAT)?;
        keys.extend(document.keys(prefix)?);
        keys.retain(|key, _| after.is_empty() || key.as_str() > after);
        match keys.keys().next_back().filter(|key| !key.is_empty()) {
            // A page can be empty, or hold only the folder's marker, where a versioned bucket has many deleted objects.
            None if document.is_truncated => {
                let next = document.next_continuation_token.filter(|next| Some(next) != token.as_ref());
                token = Some(next.ok_or(Error::Malformed(WHAT))?);
            }
            last => return Ok(Page { until: last.filter(|_| document.is_truncated).cloned(), keys }),
        }
    }
}

impl ListBucketResult {
    fn keys(&self, prefix: &str) -> Result<BTreeMap<String, Option<Object>>, Error> {
        let relative = |key: &str| {
            let key = match self.encoding_type {
                Some(_) => percent_decode_str(&key.replace('+', " ")).decode_utf8().ok()?.into_owned(),
                None => key.to_owned(),
            };
            Some(key.strip_prefix(prefix)?.to_owned())
        };
        let objects = self.contents.iter().map(|ListedObject { key, e_tag, size, last_modified }| {
            let stored = humantime::parse_rfc3339(last_modified).ok()?;
            let stored = stored.duration_since(SystemTime::UNIX_EPOCH).ok()?;
            Some((relative(key)?, Some(Object { version: unquote(e_tag), size: *size, stored })))
        });
        let folders = self.common_prefixes.iter().map(|folder| Some((relative(&folder.prefix)?, None)));
        folders.chain(objects).collect::<Option<_>>().ok_or(Error::Malformed(WHAT))
    }
}
