//! Where in a store a snapshot is.

use std::fmt;

use thawbox_api::Error;
use thawbox_api::config::s3::{is_bucket, is_folder};
use thawbox_api::config::{S3, SNAPSHOT_SCHEME, check_name};
use thawbox_guest_protocol::s3::RESERVED;
use thawbox_s3::SNAPSHOT_FOLDER;
use thawbox_store::Digest;

const MAX_FOLDER: usize = 512;
/// What the default mounts reach, for one user or another.
const MOUNTABLE: [&str; 4] = ["users/", "orgs/", "public/", "tenants/"];

/// `s3://BUCKET/FOLDER/NAME`.
#[derive(Clone, Debug)]
pub struct Address {
    pub bucket: String,
    /// Empty, or ending in a slash.
    folder: String,
    name: String,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let refuse = |problem: &str| Error::Invalid(format!("{url:?} is not a snapshot's URL: {problem}"));
        let parts = url.strip_prefix(SNAPSHOT_SCHEME).and_then(|rest| rest.split_once('/'));
        let (bucket, path) =
            parts.ok_or_else(|| refuse("give s3://BUCKET/NAME or s3://BUCKET/FOLDER/NAME"))?;
        if !is_bucket(bucket) {
            return Err(refuse(&format!("{bucket:?} is not the name of a bucket")));
        }
        let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        if folder.len() > MAX_FOLDER || !folder.split_terminator('/').all(is_folder) {
            return Err(refuse(&format!(
                "it may have up to {MAX_FOLDER} bytes of folders whose names have only letters, digits, \
                 spaces and _ . : = + @ -, and are not `.`, `..` or `{RESERVED}*`"
            )));
        }
        check_name("snapshot", name).map_err(|error| refuse(&error.to_string()))?;
        Ok(Self { bucket: bucket.into(), folder: folder.into(), name: name.into() })
    }

    /// The prefix that it lies in, of those that sandboxes mount by default or under the settings of `store`.
    pub fn mountable_prefix<'a>(&self, store: &'a S3) -> Option<&'a str> {
        let is_here = |bucket: Option<&String>| bucket.is_none_or(|bucket| *bucket == self.bucket);
        let mounts =
            store.mounts.iter().filter(|mount| is_here(mount.bucket.as_ref().or(store.bucket.as_ref())));
        let mut prefixes = MOUNTABLE.into_iter().chain(mounts.map(|mount| mount.prefix.as_str()));
        prefixes.find(|prefix| self.lies_in(prefix))
    }

    pub fn check_unmountable(&self, store: &S3) -> Result<(), Error> {
        let Some(prefix) = self.mountable_prefix(store) else { return Ok(()) };
        Err(Error::Invalid(format!(
            "refusing to push to {self}: sandboxes can mount the prefix {prefix:?}, so choose a folder \
                 outside it"
        )))
    }

    /// From its first `{user}` or `{org}` on, a folder's name stands for any text.
    fn lies_in(&self, prefix: &str) -> bool {
        let mut folders = self.folder.split_terminator('/');
        prefix.split_terminator('/').all(|pattern| {
            let fits = |name: &str| {
                pattern.split_once('{').map_or(name == pattern, |(start, _)| name.starts_with(start))
            };
            folders.next().is_some_and(fits)
        })
    }

    pub fn prefix(&self) -> String {
        format!("{}{SNAPSHOT_FOLDER}/", self.folder)
    }

    pub fn record_key(&self) -> String {
        format!("{}records/{}", self.prefix(), self.name)
    }

    pub fn blob_prefix(&self) -> String {
        format!("{}blobs/", self.prefix())
    }

    pub fn blob_key(&self, digest: &Digest) -> String {
        format!("{}{digest}", self.blob_prefix())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{SNAPSHOT_SCHEME}{}/{}{}", self.bucket, self.folder, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use thawbox_api::config::S3Mount;

    #[test]
    fn a_url_is_a_bucket_plain_folders_and_a_name() {
        let key = |url: &str| Address::parse(url).map(|address| address.record_key());
        assert_eq!(key("s3://data/x").unwrap(), ".thawbox-snapshots/records/x");
        assert_eq!(key("s3://data/a/b/x").unwrap(), "a/b/.thawbox-snapshots/records/x");
        for url in
            ["x", "s3://data", "s3://data/", "s3://D/x", "s3://data//x", "s3://data/a/../x", "s3://data/a/"]
        {
            assert!(key(url).unwrap_err().to_string().contains("not a snapshot's URL"), "{url}");
        }
    }

    #[test]
    fn a_file_is_stored_under_its_digest() {
        let key = Address::parse("s3://data/a/x").unwrap().blob_key(&Digest([0xab; 32]));
        assert_eq!(key, format!("a/.thawbox-snapshots/blobs/{}", "ab".repeat(32)));
    }

    #[test]
    fn no_prefix_that_any_user_mounts_takes_a_snapshot() {
        let mounts = vec![S3Mount::new("v2/u-{user}/", "/a"), "s3://whole:/b".parse().unwrap()];
        let mut store = S3::default();
        store.bucket = Some("data".into());
        store.mounts = mounts;
        let is_taken =
            |path| Address::parse(&format!("s3://{path}/x")).unwrap().check_unmountable(&store).is_ok();
        for path in ["data/users", "data/orgs/o7", "other/public/a", "data/v2/u-7", "data/v2/u-7/a", "whole"]
        {
            assert!(!is_taken(path), "{path}");
        }
        for path in ["data", "data/username", "data/a/users", "data/v2", "data/v2/saved", "other/v2/u-7"] {
            assert!(is_taken(path), "{path}");
        }
    }
}
