//! A bucket in memory, which panics at any request that a mount's credentials should not be used for.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use percent_encoding::percent_decode_str;
use thawbox_guest_protocol::s3::RESERVED;
use ureq::http::{Method, Response};

use super::{READ_ONLY, WRITABLE};
use crate::conditions::PROBE;
use crate::service::{S3Request, encode_path};
use crate::{Error, Refusal, lock};

/// Short, so that small folders take several.
const PAGE_KEYS: usize = 4;

pub(crate) struct Store(pub Mutex<BTreeMap<String, Vec<u8>>>);

pub(super) fn version(content: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:x}", hasher.finish() as u32)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into()
}

fn refusal(status: u16) -> Error {
    Error::Refused { host: "store".into(), refusal: Box::new(Refusal { status, ..Refusal::default() }) }
}

fn check_key(key: &str, changes: bool) {
    assert!(
        key.starts_with(WRITABLE) || (key.starts_with(READ_ONLY) && !changes),
        "{key:?} is out of bounds"
    );
    let is_plain = |name: &str| {
        let is_thawboxs = name == ".thawbox-attributes" || name.starts_with(PROBE);
        !["", ".", ".."].contains(&name) && (!name.starts_with(RESERVED) || is_thawboxs)
    };
    assert!(key.len() <= 1024 && key.strip_suffix('/').unwrap_or(key).split('/').all(is_plain), "{key:?}");
}

impl Store {
    pub fn answer(&self, call: &S3Request) -> Result<Response<Vec<u8>>, Error> {
        let target = call.target.strip_prefix('/').unwrap();
        assert!(target.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#'), "{target:?}");
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query = BTreeMap::from_iter(query.split('&').filter_map(|pair| pair.split_once('=')));
        if query.contains_key("list-type") {
            let value = |name| query.get(name).map(|text| decode(text)).unwrap_or_default();
            let after = value("start-after").max(value("continuation-token"));
            return Ok(Response::new(self.list(&value("prefix"), &after, query.contains_key("delimiter"))));
        }
        let key = decode(path);
        let mut objects = lock(&self.0);
        check_key(&key, ![Method::GET, Method::HEAD].contains(&call.method));
        let header =
            |name| call.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str());
        let mut content = objects.get(&key).cloned();
        let tag = |content: &[u8]| format!("\"{}\"", version(content));
        if header("if-match")
            .is_some_and(|wanted| content.as_deref().is_none_or(|found| tag(found) != wanted))
            || (header("if-none-match").is_some() && content.is_some())
        {
            return Err(refusal(412));
        }
        match (&call.method, header("x-amz-copy-source").map(decode)) {
            // No input has enough bytes for an upload in parts.
            (&Method::POST, _) => return Err(refusal(501)),
            (&Method::DELETE, _) => {
                objects.remove(&key);
                return Ok(Response::default());
            }
            (&Method::PUT, None) => content = Some(call.body.into()),
            (&Method::PUT, Some(source)) => {
                let source = source.strip_prefix("/bucket/").unwrap();
                check_key(source, true);
                content = objects.get(source).cloned();
            }
            _ => {}
        }
        let content = content.ok_or_else(|| refusal(404))?;
        objects.insert(key, content.clone());
        let response =
            Response::builder().header("etag", tag(&content)).header("content-length", content.len());
        let (status, body) = match header("range")
            .and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
        {
            Some((first, last)) => {
                let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap());
                assert!(first <= last && last - first < 8 << 20);
                let part = content.get(first..content.len().min(last + 1)).filter(|part| !part.is_empty());
                (206, part.ok_or_else(|| refusal(416))?.into())
            }
            None if call.method == Method::PUT => {
                (200, format!("<R><ETag>{}</ETag></R>", tag(&content)).into())
            }
            None => (200, content),
        };
        Ok(response.status(status).body(body).unwrap())
    }

    fn list(&self, prefix: &str, after: &str, by_folder: bool) -> Vec<u8> {
        check_key(prefix, false);
        let objects = lock(&self.0);
        let mut found = BTreeMap::new();
        for (key, content) in objects.iter().filter(|(key, _)| key.starts_with(prefix)) {
            match key[prefix.len()..].find('/').filter(|_| by_folder) {
                Some(slash) => found.insert(&key[..=prefix.len() + slash], None),
                None => found.insert(key, Some(content)),
            };
        }
        found.retain(|key, _| *key > after);
        let mut page = format!(
            "<R><EncodingType>url</EncodingType><IsTruncated>{}</IsTruncated>",
            found.len() > PAGE_KEYS
        );
        for (key, content) in found.into_iter().take(PAGE_KEYS) {
            let key = encode_path(key);
            let _ = match content.map(|content| (version(content), content.len())) {
                None => write!(page, "<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"),
                Some((version, size)) => write!(
                    page,
                    "<Contents><Key>{key}</Key><ETag>{version}</ETag><Size>{size}</Size>\
                     <LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                ),
            };
        }
        (page + "</R>").into()
    }
}
